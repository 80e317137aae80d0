"""The expression graph that a formula builds when it is called on symbols."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
Kind = Literal["real", "truth", "word"]  # the network's float type, a comparison's result, a wrapping uint32

# What a back end implements, besides "variable" and "constant". `maximum` and `minimum` pass on a NaN in their first
# operand. `add`, `multiply`, `equal`, the orderings and `where` also take words.
FUNCTIONS = ("negative", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "right_shift")
REDUCTIONS = ("sum", "max")  # over one row's outputs
# What `rewrite.lower` removes before a back end sees it.
COMPOSITES = ("sigmoid", "softplus", "softmax", "detach", "power")

ARITY = {
    **dict.fromkeys((*FUNCTIONS, *REDUCTIONS, *COMPOSITES), 1),
    **dict.fromkeys((*ARITHMETIC, *COMPARISONS, *BITWISE, "power"), 2),
    "where": 3,
}
_FOLDED: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_nodes: WeakValueDictionary[str, Expr] = WeakValueDictionary()


def _operator(op: str, *, swap: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Expr:
    """One node. Equal expressions are one object, so that a shared subexpression is computed once.

    `label` is a variable's name or a constant's value. `digest` identifies the whole expression across processes.
    """

    __slots__ = ("__weakref__", "args", "digest", "kind", "label", "op")
    op: str
    args: tuple[Expr, ...]
    label: Any
    kind: Kind
    digest: str

    def __new__(cls, op: str, args: tuple[Expr, ...], label: Any, kind: Kind) -> Expr:
        digest = hashlib.sha256(repr((op, [arg.digest for arg in args], label, kind)).encode()).hexdigest()
        node = object.__new__(cls)
        node.op, node.args, node.label, node.kind, node.digest = op, args, label, kind, digest
        return _nodes.setdefault(digest, node)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __rshift__ = _operator("bitwise_xor"), _operator("right_shift")
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use gpubp.ops.where, maximum or minimum")

    def __float__(self) -> float:
        raise TypeError("a formula is called on symbols, not numbers: use the functions of gpubp.ops")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a formula treats all outputs alike, and cannot pick one: use gpubp.ops.sum or max on the row")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"a formula's arguments are symbols, with no .{name}: use the functions of gpubp.ops")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Expr:
        """Let NumPy's scalars stand on the left of an operator, and `np.exp` stand for `ops.exp`."""
        if ufunc.__name__ in ("greater", "greater_equal"):
            return apply(ufunc.__name__.replace("greater", "less"), *args[::-1])
        if method != "__call__" or options or ufunc.__name__ not in ARITY:
            raise TypeError(f"a formula cannot use numpy.{ufunc.__name__}: use the functions of gpubp.ops")
        return apply(ufunc.__name__, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.label, self.kind)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})" if self.args else str(self.label)

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.label == value


def variable(name: str, kind: Kind = "real") -> Expr:
    return Expr("variable", (), name, kind)


def constant(value: float, kind: Kind = "real") -> Expr:
    if not isinstance(value, Real):
        raise TypeError(f"a formula's constants must be plain numbers, not {type(value).__name__}")
    return Expr("constant", (), int(value) if kind == "word" else float(value), kind)


def apply(op: str, *operands: Expr | float) -> Expr:
    """The node `op(*operands)`. Numbers take their fellow operand's kind, and a truth used as a number is 0 or 1."""
    kind: Kind = "word" if any(isinstance(x, Expr) and x.kind == "word" for x in operands) else "real"
    args = [x if isinstance(x, Expr) else constant(x, kind) for x in operands]
    if op in BITWISE:
        if args[0].kind != args[1].kind or args[0].kind == "real" or (op == "right_shift" and kind != "word"):
            raise TypeError("&, | and ^ join two comparisons, each in its own brackets")
        return Expr(op, tuple(args), None, args[0].kind)
    first = 0
    if op == "where":
        args[0], first = args[0] if args[0].kind == "truth" else args[0] != 0, 1
    args[first:] = [apply("where", x, 1, 0) if x.kind == "truth" else x for x in args[first:]]
    simpler = _simplify(op, args) if kind == "real" else None
    return Expr(op, tuple(args), None, "truth" if op in COMPARISONS else kind) if simpler is None else simpler


def _simplify(op: str, args: Sequence[Expr]) -> Expr | None:
    """Remove the zeros and ones that differentiation leaves behind."""
    x, y = args[0], args[-1]
    if op in _FOLDED and all(arg.op == "constant" for arg in args):
        return constant(_FOLDED[op](*(arg.label for arg in args)))
    if op in ("add", "multiply", "maximum", "minimum") and x.op == "constant" and y.op != "constant":
        return apply(op, y, x)
    if (op in ("add", "subtract") and y.is_constant(0)) or (op in ("multiply", "divide") and y.is_constant(1)):
        return x
    if (op == "multiply" and y.is_constant(0)) or (op == "divide" and x.is_constant(0)):
        return constant(0)
    if op == "multiply" and y.is_constant(-1):
        return -x
    if op == "subtract" and x.is_constant(0):
        return -y
    if op in ("negative", "abs") and x.op == "negative":
        return x.args[0] if op == "negative" else abs(x.args[0])
    if op == "where" and args[1] is y:
        return y
    return None


def walk(outputs: Iterable[Expr], stop: Container[Expr] = ()) -> list[Expr]:
    """Every node that `outputs` need, operands first. A node in `stop` is listed, but not entered."""
    order: dict[Expr, None] = {}
    pending = [(node, False) for node in reversed(list(outputs))]
    while pending:
        node, entered = pending.pop()
        if entered or node in stop:
            order[node] = None
        elif node not in order:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def evaluate(outputs: Sequence[Expr], known: Mapping[Expr, T], compute: Callable[[Expr, list[T]], T]) -> list[T]:
    """Fold the graph: `compute(node, its operands' values)` gives the value of each node that is not `known`."""
    values = dict(known)
    for node in walk(outputs, known):
        if node not in values:
            values[node] = compute(node, [values[arg] for arg in node.args])
    return [values[node] for node in outputs]


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    return apply(node.op, *args) if args else node


def substitute(expression: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return evaluate([expression], replacements, rebuild)[0]


def depends_on(expression: Expr, nodes: Container[Expr]) -> bool:
    return any(node in nodes for node in walk([expression]))


def varies_along_row(expression: Expr) -> bool:
    """Whether `expression` has a value per output, rather than one per row."""
    reductions = {node for node in walk([expression]) if node.op in REDUCTIONS}
    return any(node.op == "variable" for node in walk([expression], reductions))


def passes(outputs: Sequence[Expr]) -> list[list[Expr]]:
    """The reductions in `outputs`, grouped so that one sweep along a row computes a group from those before it."""
    groups: dict[int, list[Expr]] = {}

    def depth(node: Expr, below: list[int]) -> int:
        level = max(below, default=0)
        if node.op in REDUCTIONS:
            groups.setdefault(level, []).append(node)
        return level + (node.op in REDUCTIONS)

    evaluate(outputs, {}, depth)
    return [groups[level] for level in sorted(groups)]


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf
