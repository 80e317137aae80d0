"""An expression as plain data, for model files. Reading one validates it and runs none of it."""

from collections.abc import Sequence
from typing import Any

from gpubp_kernels.symbolic.expr import ARITY, Expr, apply, constant, variable, walk

MAX_NODES = 500


def to_listing(expression: Expr) -> list[list[Any]]:
    """One entry per node, operands first: ["variable", name], ["constant", text] or [operation, positions...]."""
    nodes = walk([expression])
    if len(nodes) > MAX_NODES:
        raise ValueError(f"a formula may have {MAX_NODES} operations; this one has {len(nodes)}")
    position = {node: i for i, node in enumerate(nodes)}
    return [[node.op, *map(position.get, node.args)] if node.args else [node.op, str(node.label)] for node in nodes]


def from_listing(listing: Sequence[Sequence[Any]], variables: Sequence[str]) -> Expr:
    if not 0 < len(listing) <= MAX_NODES:
        raise ValueError(f"a formula has 1 to {MAX_NODES} operations, not {len(listing)}")
    nodes: list[Expr] = []
    for op, *operands in listing:
        if op == "variable" and len(operands) == 1 and operands[0] in variables:
            nodes.append(variable(operands[0]))
        elif op == "constant" and len(operands) == 1:
            nodes.append(constant(float(operands[0])))
        elif ARITY.get(op) == len(operands) and all(type(i) is int and 0 <= i < len(nodes) for i in operands):
            nodes.append(apply(op, *(nodes[i] for i in operands)))
        else:
            raise ValueError(f"entry {len(nodes)} of a formula is not a known operation on earlier entries")
    return nodes[-1]
