"""What `evaluate` and `gradients` return."""

from dataclasses import dataclass, field

from gpubp_kernels.backend import Array


@dataclass(frozen=True)
class Evaluation:
    cost: float
    accuracy: float | None = None  # when the targets are classes; with several labels per row, all must be right
    r2: float | None = None  # for regression: the coefficient of determination, averaged over the outputs


@dataclass(frozen=True)
class Gradients:
    cost: float
    weights: list[Array]  # dC/dW[l], (n_out, n_in)
    biases: list[Array]  # dC/db[l], (n_out,)
    # With per_row=True:
    activations: list[Array] | None = None  # a[0], ..., a[L], each (rows, width)
    deltas: list[Array] | None = None  # dC_x/dz[l] for l = 1..L
    inputs: Array | None = None  # dC_x/dx, (rows, n_in)
    parameters: dict[str, Array] = field(default_factory=dict, kw_only=True)  # by name, as in `Network.parameters`
