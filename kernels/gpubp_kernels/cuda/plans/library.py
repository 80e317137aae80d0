"""The library plan: cuBLASLt for large matmuls, and fused kernels for all that lies between them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpubp_kernels import formulas
from gpubp_kernels.architecture import Block
from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import choice, cublaslt, translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div, padded
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Settings, Stored
from gpubp_kernels.cuda.plans.library_user import LibraryUser
from gpubp_kernels.cuda.plans.walker import Walker, outer_products
from gpubp_kernels.cuda.source import BF16
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, DenseForward, Hadamard, OuterProduct, Stage, Tensor
from gpubp_kernels.symbolic import ops

_RELU = ops.maximum(formulas.Z, 0)


class _Tail(NamedTuple):
    """The stages on each side of the head that tail.cu takes over."""

    tiling: choice.TailTiling
    forward: DenseForward
    backward: DenseBackward | None

    def has(self, stage: Stage) -> bool:
        return stage is self.forward or stage is self.backward


class _Extras(NamedTuple):
    """More of the backward pass for cuBLASLt to do. Reports of its speed conflict, so only timing turns it on."""

    delta_epilogue: int = 0  # 1 for ReLU's slope, from a mask that the forward matmul writes; 2 for db as well
    gradient_epilogue: int = 0  # 1 for db, in the matmul for dW
    bf16_gradient: int = 0  # 1 to round dW, once it is summed, if it goes straight to an update


class _Summer(Enum):
    """What sums a delta's columns for the bias gradient."""

    TAIL = auto()
    HADAMARD = auto()  # as it finishes the delta
    OWN_LAUNCH = auto()
    DELTA_MATMUL = auto()
    GRADIENT_MATMUL = auto()


class LibraryPlan(Walker, LibraryUser):
    """Gradients are made in turns, from the top down. A turn has at most one matrix, and the vectors just above it."""

    def __init__(self, state: DeviceState, work: Work, settings: Settings) -> None:
        self.keeps_rounded = state.architecture.precision == "bf16"
        super().__init__(state, work, settings, BF16 if self.keeps_rounded else state.architecture.dtype, True)
        self._turns = [products for run in self._runs if (products := outer_products(run))]
        self._turn_of = {product.block: turn for turn, products in enumerate(self._turns) for product in products}
        carried = [stage.then for stage in self.stages if isinstance(stage, DenseBackward)]
        self._finished = {then.delta for then in carried if then.skip or then.kept}  # after their matmuls
        self._under_weights = {product.delta for product in outer_products(self.stages) if product.a_in}
        self._column_parts: dict[Tensor, Array] = {}
        for tensor in sorted(self._finished | {product.delta for product in outer_products(self.stages)}):
            parts = max(self._parts(work.capacity, tensor), self._strips(work.capacity, tensor)[0][1])
            self._column_parts[tensor] = state.gpu.xp.empty((parts, padded(tensor.width)), self.real)
        maskable = self._maskable()
        self._extras = self._picked_extras(bool(maskable))
        self._masks = {
            delta: state.gpu.xp.empty((work.capacity, cublaslt.mask_bytes(padded(delta.width))), np.uint8)
            for delta in (maskable if self._extras.delta_epilogue else ())
        }

    def backward(self, batch: Batch, epilogue: Epilogue) -> Iterator[Command | Stored]:
        """A batch for which cuBLASLt has no algorithm with one of the extras does without them all."""
        extras = self._extras
        if any(extras):
            with suppress(cublaslt.NoAlgorithmError):
                return iter(list(super().backward(batch, epilogue)))
        try:
            self._extras = _Extras()
            return iter(list(super().backward(batch, epilogue)))
        finally:
            self._extras = extras

    def isolated(self, batch: Batch, stage: Stage, epilogue: Epilogue) -> Iterator[Command]:
        if isinstance(stage, OuterProduct):
            yield from self._weight_gradient(batch, stage, epilogue)
            yield from self._end_turn(batch, [stage], epilogue)
        else:
            yield from super()._commands(batch, stage)

    def _commands(self, batch: Batch, stage: Stage) -> Iterator[Command]:
        if self._tail and stage is self.output:
            yield self._tail_launch(batch, self._tail)
        elif not (self._tail and self._tail.has(stage)):
            yield from super()._commands(batch, stage)

    # The tail

    @cached_property
    def _tail(self) -> _Tail | None:
        tiling = choice.tail_tiling(self.state.architecture)
        if not (tiling and self.settings.pick("tail", 1, (0, 1))):
            return None
        *_, last = (stage for stage in self.stages if isinstance(stage, DenseForward))
        carrying = (stage for stage in self.stages if isinstance(stage, DenseBackward) and stage.block == last.block)
        return _Tail(tiling, last, next(carrying, None))

    def _as_launched(self) -> Sequence[Stage]:
        """The tail writes the delta below before dW has read the last layer's input, so each needs a buffer."""
        if not (self._tail and self._tail.backward):
            return self.stages
        stages = [stage for stage in self.stages if not self._tail.has(stage)]
        return [self._tail.backward if stage is self.output else stage for stage in stages]

    def _tail_launch(self, batch: Batch, tail: _Tail) -> Command:
        (block, a_in, z, *_), tiling, delta = tail.forward, tail.tiling, self.output.delta
        then = tail.backward.then if tail.backward else Hadamard(a_in._replace(role="delta"), None, None, None)
        constants = translate.constants(
            OUTPUTS=tiling.outputs, ACROSS=tiling.across, SPANS=tiling.spans, LANES=tiling.lanes, BLOCKS=tiling.blocks,
            CARRIES=tail.backward is not None,
        )  # fmt: skip
        kernel = self._kernel("tail", constants, self._hadamard_code(then), translate.head(self.output.head, self.real))
        layers = self._layer(batch, z, block=block, a_in=a_in, delta=delta), self._hadamard_layer(batch, then)
        weights = self.state.layout.weights(self._parameters, block)
        parts = delta and self._column_parts[delta], self._column_parts.get(then.delta)
        return self.launch(kernel, self._tail_blocks(batch.rows, tiling), batch.record, *layers, weights, *parts)

    def _tail_blocks(self, rows: int, tiling: choice.TailTiling) -> int:
        return min(ceil_div(rows, tiling.rows), tiling.blocks * self.limits.multiprocessors)

    # The extras

    def _maskable(self) -> list[Tensor]:
        """The deltas that cuBLASLt carries back to a ReLU of its own."""
        forward = {stage.a for stage in self.stages if isinstance(stage, DenseForward) and self._relu_epilogue(stage)}
        carried = (stage.then for stage in self.stages if isinstance(stage, DenseBackward))
        return [t.delta for t in carried if t.kept in forward and not t.skip and not self._is_from_tail(t.delta)]

    def _picked_extras(self, maskable: bool) -> _Extras:
        pick, on_tensor_cores = self.settings.pick, self._trains_on_tensor_cores
        return _Extras(
            pick("delta epilogue", 0, range(3 if maskable else 1)),
            pick("gradient epilogue", 0, range(1 + on_tensor_cores)),
            pick("bf16 gradient", 0, range(1 + (on_tensor_cores and self.keeps_rounded and not self.work.layerwise))),
        )

    def _mask(self, delta: Tensor) -> Array:
        return self._masks.get(delta) if self._extras.delta_epilogue else None

    # The other layers

    def _dense_forward(self, batch: Batch, stage: DenseForward) -> Iterator[Command]:
        block, a_in, z = stage.block, self._array(batch, stage.a_in), self._array(batch, stage.a)
        weights = self.state.layout.weights(self._parameters, block)
        if self._relu_epilogue(stage):
            mask = self._mask(stage.a._replace(role="delta"))
            relu = cublaslt.relu(self.state.layout.bias(self._parameters, block), mask)
            try:
                yield self._matmul("forward", block, a_in, weights, z, transpose_right=True, fusion=relu)
                return
            except cublaslt.NoAlgorithmError:
                if mask is not None:  # which the way back counts on
                    raise
        yield self._matmul("forward", block, a_in, weights, z, transpose_right=True)
        if stage.a != self.output.z:
            grid, across = self._strips(batch.rows, stage.a)
            kernel = self._kernel("activate", self._forward_code(stage))
            yield self.launch(kernel, grid, batch.record, self._dense_layer(batch, stage), across)

    def _last_bias(self) -> Array:
        return self.state.layout.bias(self.state.slots[0], self.state.architecture.blocks[-1])

    def _dense_backward(self, batch: Batch, stage: DenseBackward) -> Iterator[Command]:
        block, above, then = stage
        weights = self.state.layout.weights(self._parameters, block)
        delta, mask, fusion = self._array(batch, then.delta), self._mask(then.delta), None
        if mask is not None:
            sums = self._summer(then.delta) is _Summer.DELTA_MATMUL
            fusion = cublaslt.relu_slope(mask, self._column_parts[then.delta] if sums else None)
        yield self._matmul("delta", block, self._array(batch, above), weights, delta, fusion=fusion)
        if then.delta in self._finished and not fusion:
            yield self._hadamard(batch, then)

    def _gradients(
        self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue
    ) -> Iterator[Command | Stored]:
        """Nothing reads the last turn's parameters again, so they are updated beside this turn's matmuls."""
        streams, turn, updates = self.state.streams, self._turn_of[products[0].block], epilogue.mode == "UPDATE"
        if updates and turn > 1:
            yield streams.join()  # this turn takes over the gradient buffer of the last but one
        if updates and turn > 0:
            yield streams.aside(self._end_turn(batch, self._turns[turn - 1], epilogue))
        for tensor in dict.fromkeys(product.delta for product in products):
            if self._summer(tensor) is _Summer.OWN_LAUNCH:
                yield self._hadamard(batch, Hadamard(tensor, None, None, None))  # which only sums
        for product in products:
            yield from self._weight_gradient(batch, product, epilogue)
        if not updates:
            yield from self._end_turn(batch, products, epilogue)
            yield from (Stored(product.block) for product in products)
        elif turn == len(self._turns) - 1:
            yield from self._end_turn(batch, products, epilogue)
            yield from [streams.join()] if turn else []

    def _weight_gradient(self, batch: Batch, product: OuterProduct, epilogue: Epilogue) -> Iterator[Command]:
        if product.a_in:
            block, delta, a_in = product.block, self._array(batch, product.delta), self._array(batch, product.a_in)
            gradient, sums = self._gradient(block, epilogue), self._summer(product.delta) is _Summer.GRADIENT_MATMUL
            fusion = cublaslt.left_sums(self._column_parts[product.delta]) if sums else None
            yield self._matmul(
                "gradient", block, delta, a_in, gradient, transpose_left=True, accumulate=epilogue.accumulate,
                fusion=fusion,
            )  # fmt: skip

    def _end_turn(self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue) -> Iterator[Command]:
        matrices, rounded = [], self._rounds_gradient(epilogue)
        for block, delta, a_in in products:
            *weights, bias = self._block_matrices[block]
            bias = bias._replace(right=self._column_parts[delta], stride=bias.ld)
            match self._summer(delta):  # cuBLASLt's sum is whole, and has the type of its matmul's result
                case _Summer.DELTA_MATMUL:
                    matrices.append(bias._replace(rounded=self.keeps_rounded))
                case _Summer.GRADIENT_MATMUL:
                    matrices.append(bias._replace(rounded=rounded))
                case _:
                    matrices.append(bias._replace(parts=self._parts(batch.rows, delta)))
            if a_in and epilogue.mode != "STORE":  # the matmul has stored the weights' gradient
                matrices.append(weights[0]._replace(right=self._gradient(block, epilogue), rounded=rounded))
        return self._finish(batch, matrices, epilogue)

    def _summer(self, delta: Tensor) -> _Summer:
        masked = self._mask(delta) is not None
        if self._is_from_tail(delta):
            return _Summer.TAIL
        if delta in self._finished and not masked:
            return _Summer.HADAMARD
        if masked and self._extras.delta_epilogue == 2:
            return _Summer.DELTA_MATMUL
        by_matmul = self._extras.gradient_epilogue and delta in self._under_weights
        return _Summer.GRADIENT_MATMUL if by_matmul else _Summer.OWN_LAUNCH

    def _parts(self, rows: int, delta: Tensor) -> int:
        """How many partial sums of its columns our own kernels make."""
        if self._tail and self._is_from_tail(delta):
            return self._tail_blocks(rows, self._tail.tiling)
        return self._strips(rows, delta)[0][1]

    def _is_from_tail(self, delta: Tensor) -> bool:
        tail = self._tail
        return tail is not None and delta in (self.output.delta, tail.backward and tail.backward.then.delta)

    def _hadamard(self, batch: Batch, then: Hadamard) -> Command:
        grid, across = self._strips(batch.rows, then.delta)
        kernel, layer = self._kernel("hadamard", self._hadamard_code(then)), self._hadamard_layer(batch, then)
        return self.launch(kernel, grid, batch.record, layer, across, self._column_parts[then.delta])

    def _gradient(self, block: Block, epilogue: Epilogue) -> Array:
        """Where dW goes. An update needs only two turns' at a time."""
        if epilogue.mode == "STORE":
            return self.state.layout.weights(self.state.gradient, block)
        ld, ld_in = padded(block.n_out), padded(block.n_in)
        memory = self._passing_gradients[self._turn_of[block] % 2]
        return memory.view(BF16 if self._rounds_gradient(epilogue) else self.real)[: ld * ld_in].reshape(ld, ld_in)

    def _rounds_gradient(self, epilogue: Epilogue) -> bool:
        """Never one that is stored, and so may be added to."""
        return bool(self._extras.bf16_gradient) and epilogue.mode == "UPDATE"

    @cached_property
    def _passing_gradients(self) -> list[Array]:
        sizes = [max(padded(block.n_out) * padded(block.n_in) for block, _, _ in turn) for turn in self._turns]
        return [self.state.gpu.xp.empty(max(sizes[parity::2], default=0), self.real) for parity in (0, 1)]

    def _relu_epilogue(self, stage: DenseForward) -> bool:
        """Bias and ReLU are the one epilogue that cuBLASLt's fastest tensor-core kernels all have built in.

        It may turn NaN into 0. In training an overflow still shows in the gradient; in a prediction it might not.
        """
        relu = stage.hidden is not None and stage.hidden.unit.value is _RELU
        return relu and self._trains_on_tensor_cores and bool(self.settings.pick("epilogue", 1, (0, 1)))

    @property
    def _trains_on_tensor_cores(self) -> bool:
        return self.work.goal.backward and self.state.architecture.precision in ("tf32", "bf16")

    @property
    def _parameters(self) -> Array:
        return self.state.rounded if self.keeps_rounded else self.state.slots[0]
