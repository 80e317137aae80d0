"""A network as a `torch.nn.Sequential`, and back."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gpubp import ops
from gpubp.activations import ACTIVATIONS, Activation
from gpubp.costs import Cost
from gpubp.layers import Layer, LayerNorm, Residual
from gpubp.network import Network
from gpubp_kernels.architecture import Rowwise
from gpubp_kernels.backend import HostArray
from gpubp_kernels.formulas import RowFormula, Z
from gpubp_kernels.symbolic.expr import REDUCTIONS, Expr, evaluate
from gpubp_kernels.symbolic.rewrite import stabilise


class InputScaling(nn.Module):
    """`(x - centre) * factor` in float64, then narrowed to the type of the weights."""

    scaling: Tensor
    like_weights: Tensor

    def __init__(self, scaling: HostArray, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scaling", torch.tensor(scaling))
        self.register_buffer("like_weights", torch.zeros(0, dtype=dtype))  # follows `.double()` and the like

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.scaling[0]) * self.scaling[1]).to(self.like_weights.dtype)


class OutputScaling(nn.Module):
    """`shift + scale * a`."""

    scaling: Tensor

    def __init__(self, scaling: HostArray, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scaling", torch.tensor(scaling, dtype=dtype))

    def forward(self, a: Tensor) -> Tensor:
        return self.scaling[0] + self.scaling[1] * a


def _on_tensors(written: Expr, z: Tensor, parameters: Mapping[Expr, Tensor] = {}) -> Tensor:
    def compute(node: Expr, operands: list[Tensor]) -> Any:
        if node.op == "constant":
            return z.new_tensor(node.label)
        if node.op in REDUCTIONS:
            return (torch.sum if node.op == "sum" else torch.amax)(operands[0].expand_as(z), -1, keepdim=True)
        if node.op == "softplus":
            return torch.logaddexp(operands[0], z.new_zeros(()))
        return getattr(torch, {"equal": "eq", "power": "pow"}.get(node.op, node.op))(*operands)

    return evaluate([stabilise(written)], {Z: z, **parameters}, compute)[0].expand_as(z)


class Formula(nn.Module):
    """An activation for which PyTorch has no module."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, z: Tensor) -> Tensor:
        return _on_tensors(self.activation.expression, z)

    def extra_repr(self) -> str:
        return self.activation.name


class RowOperation(nn.Module):
    """A row operation for which PyTorch has no module."""

    def __init__(self, formula: RowFormula, vectors: list[nn.Parameter]) -> None:
        super().__init__()
        self.written, self.symbols, self.vectors = formula.written, formula.parameters, nn.ParameterList(vectors)

    def forward(self, a: Tensor) -> Tensor:
        return _on_tensors(self.written, a, dict(zip(self.symbols, self.vectors, strict=True)))


class Skip(nn.Sequential):
    """`a + modules(a)`."""

    def forward(self, a: Tensor) -> Any:
        return a + super().forward(a)


_MODULES: dict[str, Callable[[], nn.Module]] = {
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": lambda: nn.GELU(approximate="tanh"),
    "silu": nn.SiLU,
    "softplus": lambda: nn.Softplus(threshold=40),  # from there on it is z to the last float64 bit
    "softmax": lambda: nn.Softmax(dim=-1),
}
# Each gives the module's f(z), or None for settings that a formula cannot express.
_FORMULAS: dict[type[nn.Module], Callable[[Any, Expr], Any]] = {
    nn.Sigmoid: lambda m, z: ACTIVATIONS["sigmoid"].expression,
    nn.Tanh: lambda m, z: ACTIVATIONS["tanh"].expression,
    nn.ReLU: lambda m, z: ACTIVATIONS["relu"].expression,
    nn.SELU: lambda m, z: ACTIVATIONS["selu"].expression,
    nn.SiLU: lambda m, z: ACTIVATIONS["silu"].expression,
    nn.GELU: lambda m, z: ACTIVATIONS["gelu"].expression if m.approximate == "tanh" else None,
    nn.LeakyReLU: lambda m, z: ops.where(z > 0, z, m.negative_slope * z),
    nn.ELU: lambda m, z: ops.where(z > 0, z, m.alpha * ops.expm1(z)),
    nn.Softplus: lambda m, z: ops.softplus(m.beta * z) / m.beta if m.threshold >= 20 else None,
    nn.Mish: lambda m, z: z * ops.tanh(ops.softplus(z)),
    nn.ReLU6: lambda m, z: ops.clip(z, 0, 6),
    nn.Hardtanh: lambda m, z: ops.clip(z, m.min_val, m.max_val),
    nn.Softmax: lambda m, z: ops.softmax(z) if m.dim in (1, -1, None) else None,
    nn.LogSoftmax: lambda m, z: ops.log(ops.softmax(z)) if m.dim in (1, -1, None) else None,
}
_COSTS = {"softmax": "log_likelihood", "sigmoid": "cross_entropy", "exp": "poisson"}


def to_sequential(net: Network, affine: HostArray | None) -> nn.Sequential:
    architecture, values, activations = net.architecture, net.parameters, iter(net.activations)
    dtype = torch.float64 if net.precision == "float64" else torch.float32
    modules: list[nn.Module] = [] if net.scaling is None else [InputScaling(net.scaling, dtype)]
    ends = [len(modules)]  # how many of them make each value
    for operation, blocks in zip(architecture.operations, architecture.operation_blocks, strict=True):
        own = [nn.Parameter(torch.tensor(values[p.name])) for block in blocks for p in (block.weight, block.bias) if p]
        if isinstance(operation, Rowwise):
            modules.append(_row_module(operation.formula, own))
        else:
            modules.append(_holding(nn.Linear(blocks[0].n_in, operation.n_out, device="meta"), *own))
            if operation.skip is not None:
                modules[ends[operation.skip] :] = [Skip(*modules[ends[operation.skip] :])]
            modules += _activation_modules(next(activations)) if operation.unit else []
        ends.append(len(modules))
    modules += _activation_modules(net.output)
    return nn.Sequential(*modules, *([] if affine is None else [OutputScaling(affine, dtype)]))


def _holding(module: nn.Linear | nn.LayerNorm, weight: nn.Parameter, bias: nn.Parameter) -> nn.Module:
    """A module made on the meta device, which draws nothing from PyTorch's generator, with these parameters."""
    module.weight, module.bias = weight, bias
    return module


def _row_module(formula: RowFormula, vectors: list[nn.Parameter]) -> nn.Module:
    if formula is LayerNorm().row_formula():
        return _holding(nn.LayerNorm(len(vectors[0]), LayerNorm.EPSILON, device="meta"), *vectors)
    return RowOperation(formula, vectors)


def _activation_modules(f: Activation) -> list[nn.Module]:
    if f.expression is Z:
        return []
    return [_MODULES[f.name]() if f.name in _MODULES and ACTIVATIONS[f.name] is f else Formula(f)]


def from_sequential(sequential: nn.Module, cost: str | Cost | None, settings: dict[str, Any]) -> Network:
    if not _is_sequence(sequential):
        raise TypeError(f"from_torch takes a torch.nn.Sequential, not {type(sequential).__name__}")
    modules = list(_flatten(sequential))
    scaling = modules.pop(0).scaling if modules and type(modules[0]) is InputScaling else None
    found = _Layers()
    for module in modules:
        found.add(module)
    if not found.linears:
        raise ValueError("the module has no Linear layer")
    if isinstance(found.layers[-1], Layer):
        raise ValueError("the module must end in a Linear layer, with or without an activation")
    *hidden, output = found.activations
    if cost is None:
        cost = _COSTS.get(output.name, "quadratic") if output else "quadratic"
    settings = {"precision": "float64" if found.linears[0].weight.dtype == torch.float64 else "float32"} | settings
    layers = [found.linears[0].in_features, *found.layers]
    net = Network(layers, [f or "identity" for f in hidden], cost, output, **settings)
    parts = ("layers", found.linears, ("weight", "bias")), ("norms", found.norms, ("scale", "shift"))
    net.set_parameters(
        {
            f"{group}.{i}.{name}": tensor
            for group, owners, names in parts
            for i, owner in enumerate(owners)
            for name, tensor in zip(names, (owner.weight, owner.bias), strict=True)
            if tensor is not None  # an absent one keeps its initial value, which changes nothing
        }
    )
    net.scaling = scaling
    return net


class _Layers:
    """A network's `layers` after the input, and its activations, read from modules one at a time."""

    def __init__(self) -> None:
        self.layers: list[int | Layer] = []
        self.activations: list[Activation | None] = []
        self.linears: list[nn.Linear] = []
        self.norms: list[nn.LayerNorm] = []
        self._width: int | None = None
        self._last: nn.Module | None = None

    def add(self, module: nn.Module) -> None:
        if type(module) is nn.Linear:
            self._follow(module, module.in_features, module.out_features)
            self.linears.append(module)
            self.layers.append(module.out_features)
            self.activations.append(None)
        elif type(module) is nn.LayerNorm:
            if len(module.normalized_shape) != 1 or module.eps != LayerNorm.EPSILON:
                raise ValueError(f"{module} has no counterpart here: a LayerNorm takes one row, with eps=1e-5")
            self._follow(module, *module.normalized_shape * 2)
            self.norms.append(module)
            self.layers.append(LayerNorm())
        elif type(module) is Skip:
            self._add_block(module)
        else:
            activation = _activation(module)
            if type(self._last) is not nn.Linear:
                raise ValueError(f"each activation must come right after a Linear, and {module} does not")
            self.activations[-1] = activation
        self._last = module

    def _follow(self, module: nn.Module, n_in: int, n_out: int) -> None:
        if self._width not in (None, n_in):
            raise ValueError(f"{module} cannot follow a layer that is {self._width} wide")
        self._width = n_out

    def _add_block(self, block: Skip) -> None:
        start = len(self.layers)
        for module in chain.from_iterable(map(_flatten, block)):
            self.add(module)
        match self.layers[start:]:
            case [LayerNorm(), int(hidden), int(width)] if (
                self.activations.pop() is None and (width,) == self.norms[-1].normalized_shape
            ):
                self.layers[start:] = [Residual(hidden)]
            case _:
                raise ValueError(f"{block} is not a LayerNorm, a Linear, an activation and a Linear back to its width")


def _is_sequence(module: object) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _flatten(module: Any) -> Iterator[nn.Module]:
    """The modules that change rows of features in evaluation mode."""
    if _is_sequence(module):
        for child in module:
            yield from _flatten(child)
    elif type(module) not in (nn.Identity, nn.Dropout) and not (type(module) is nn.Flatten and module.start_dim == 1):
        yield module


def _activation(module: nn.Module) -> Activation:
    expression: Any
    if type(module) is Formula:
        expression, custom = module.activation.expression, module.activation
    else:
        expression = _FORMULAS[type(module)](module, Z) if type(module) in _FORMULAS else None
        if expression is None:
            known = ", ".join(kind.__name__ for kind in _FORMULAS)
            raise ValueError(
                f"{module} has no counterpart here. Linear, LayerNorm, Dropout, Flatten and Identity have, and so have "
                f"{known}; GELU only with approximate='tanh'"
            )
        custom = Activation(lambda z: expression, init="he", name=type(module).__name__)
    return next((f for f in ACTIVATIONS.values() if f.expression is expression), custom)
