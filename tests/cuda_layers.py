"""Layers that reach what LayerNorm and Residual leave out of the CUDA kernels."""

from dataclasses import dataclass
from typing import ClassVar

from gpubp import layers, ops
from gpubp_kernels.architecture import Dense


@dataclass(frozen=True)
class Bypass(layers.Layer):
    """A residual block with no norm, so that on the way back its skip joins a matmul."""

    hidden: int
    n_activations = 1

    def operations(self, position, width, units):
        return [Dense(self.hidden, next(units)), Dense(width, skip=position)]


@dataclass(frozen=True)
class Peak(layers.RowLayer):
    """It has a maximum, and two parameters with terms of their own."""

    group = "peaks"
    initial: ClassVar = {"gain": 1.0, "lean": 0.5}

    def formula(self, a, gain, lean):
        return gain * a - ops.tanh(lean) * ops.max(a)


@dataclass(frozen=True)
class Mix(layers.RowLayer):
    """It is exact on whole numbers."""

    group = "mixes"
    initial: ClassVar = {"gain": 1.0, "pick": 0.0, "spread": 0.0, "shift": 0.0}

    def formula(self, a, gain, pick, spread, shift):
        return gain * a + spread * ops.sum(pick * a) + shift
