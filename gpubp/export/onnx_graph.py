"""A network as an ONNX graph. Formulas are translated from their expressions, so users' own export too."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from gpubp.activations import ACTIVATIONS
from gpubp.data.scaling import needs_float64
from gpubp.network import Network
from gpubp_kernels.architecture import Architecture, Rowwise
from gpubp_kernels.backend import HostArray
from gpubp_kernels.formulas import Z
from gpubp_kernels.symbolic.expr import REDUCTIONS, Expr, evaluate
from gpubp_kernels.symbolic.rewrite import lower

_OPSET, _IR_VERSION = 18, 8  # a pair from 2022, which every maintained runtime reads
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph

_WHOLE = {ACTIVATIONS[name].expression: name.capitalize() for name in ("relu", "sigmoid", "tanh", "softmax")}
_OPERATORS = {
    "negative": "Neg", "abs": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh", "sin": "Sin",
    "cos": "Cos", "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max",
    "minimum": "Min", "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "bitwise_and": "And",
    "bitwise_or": "Or", "bitwise_xor": "Xor", "where": "Where",
}  # fmt: skip


class Graph:
    """Nodes and constants in the making. Each method returns the name of its result."""

    def __init__(self, dtype: np.dtype[Any], prefix: str = "") -> None:
        self.dtype, self._prefix = dtype, prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def node(self, op: str, *operands: str, **attributes: Any) -> str:
        name = f"{self._prefix}{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, operands, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> str:
        name = name or f"{self._prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def cast(self, x: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
        return x if source == target else self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(target))

    def formula(self, written: Expr, z: str, parameters: Mapping[Expr, str] = {}) -> str:
        """An activation or a row formula."""
        if written in _WHOLE:
            return self.node(_WHOLE[written], z)
        expression = lower(written)
        (a,) = evaluate([expression], {Z: z, **parameters}, lambda node, operands: self._operation(node, operands, z))
        return self._along_row(a, expression, z)

    def network(self, architecture: Architecture, parameters: Mapping[str, HostArray], x: str) -> str:
        """a[L], from a[0]. Parameters keep their names."""
        a = [x]
        for name, values in parameters.items():
            self.constant(values, name=name)
        for operation, blocks in zip(architecture.operations, architecture.operation_blocks, strict=True):
            names = [parameter.name for block in blocks for parameter in (block.weight, block.bias) if parameter]
            if isinstance(operation, Rowwise):
                formula = operation.formula
                a.append(self.formula(formula.written, a[-1], dict(zip(formula.parameters, names, strict=True))))
            else:
                z = self.node("Gemm", a[-1], *names, transB=1)
                z = z if operation.skip is None else self.node("Add", z, a[operation.skip])
                a.append(self.formula(operation.unit.written, z) if operation.unit else z)
        return self.formula(architecture.head.written, a[-1])

    def _along_row(self, x: str, expression: Expr, z: str) -> str:
        """`x` in the shape of z."""
        return x if _has_shape_of_z(expression) else self.node("Expand", x, self.node("Shape", z))

    def _operation(self, expression: Expr, operands: list[str], z: str) -> str:
        op, node = expression.op, self.node
        if op in _OPERATORS:
            return node(_OPERATORS[op], *operands)
        if op == "constant":
            return self.constant(expression.label)
        if op == "not_equal":
            return node("Not", node("Equal", *operands))
        (x,) = operands
        if op in ("sum", "max"):
            row = self._along_row(x, expression.args[0], z)
            return node(f"Reduce{op.capitalize()}", row, self.constant([1], np.int64))
        one = self.constant(1)
        if op == "expm1":  # tanh(x / 2) (e^x + 1), which does not cancel near 0
            return node("Mul", node("Tanh", node("Mul", x, self.constant(0.5))), node("Add", node("Exp", x), one))
        if op == "log1p":  # x / (u - 1) undoes the rounding of u = 1 + x
            u = node("Add", x, one)
            exact = node("Mul", node("Log", u), node("Div", x, node("Sub", u, one)))
            return node("Where", node("Equal", u, one), x, exact)
        raise ValueError(f"ONNX has no counterpart of the operation {op}")


def _has_shape_of_z(expression: Expr) -> bool:
    return evaluate([expression], {Z: True}, lambda node, operands: node.op not in REDUCTIONS and any(operands))[0]


def build(net: Network, input_dtype: Any, affine: HostArray | None, metadata: Mapping[str, str]) -> ModelProto:
    dtype = net.architecture.dtype
    if net.architecture.n_parameters * dtype.itemsize > _MAX_BYTES:
        raise ValueError("an ONNX file holds at most 2 GiB of weights")
    needed = np.dtype(np.float64) if net.scaling is not None and needs_float64(*net.scaling) else dtype
    given = needed if input_dtype is None else np.dtype(input_dtype)
    if given not in (np.float32, np.float64):
        raise ValueError(f"input_dtype must be float32 or float64, not {given}")

    graph, a, current = Graph(dtype), "input", given
    if net.scaling is not None:
        current = np.result_type(given, needed)
        a = graph.node("Sub", graph.cast(a, given, current), graph.constant(net.scaling[0], current, "centre"))
        a = graph.node("Mul", a, graph.constant(net.scaling[1], current, "factor"))
    a = graph.network(net.architecture, net.parameters, graph.cast(a, current, dtype))
    result, width = dtype, net.layers[-1]
    if affine is not None:
        wide = needs_float64(affine[0], 1 / np.where(affine[1], affine[1], 1))
        result, width = np.result_type(np.float64 if wide else given, dtype), affine.shape[1]
        a = graph.node("Mul", graph.cast(a, dtype, result), graph.constant(affine[1], result, "output_scale"))
        a = graph.node("Add", a, graph.constant(affine[0], result, "output_shift"))
    graph.nodes[-1].output[0] = "output"

    ends = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind), ["rows", columns])]
        for name, kind, columns in (("input", given, net.layers[0]), ("output", result, width))
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "gpubp", ends[0], ends[1], graph.constants),
        producer_name="gpubp",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(model, dict(metadata))
    return model
