"""The table of stages that the compiled step runs: each lowered stage, with its buffers and its kernel."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels import counters, formulas
from gpubp_kernels.architecture import Block
from gpubp_kernels.cpu import compiler, epilogues, gather, head, memory, plan, rowwise
from gpubp_kernels.cpu.memory import PanelLayout, address
from gpubp_kernels.cpu.plan import round_up
from gpubp_kernels.cpu.records import SCAN, STAGE
from gpubp_kernels.cpu.vector import LINE
from gpubp_kernels.formulas import UpdateRule
from gpubp_kernels.lowering import (
    DenseBackward,
    DenseForward,
    Goal,
    Hadamard,
    Hidden,
    InputGradient,
    OuterProduct,
    OutputAndCost,
    RowBackward,
    RowForward,
    Stage,
    Tensor,
    assign_buffers,
    result_of,
)

kernel = lru_cache(maxsize=1024)(compiler.kernel)
_MATMULS = "forward", "join", "backward", "outer"  # the functions of `matmuls`
_IDENTITY = formulas.unit(formulas.Z)


class JobKind(NamedTuple):
    """All that decides a job's memory and kernels."""

    task: int
    choice: plan.Choice
    x_item: int
    scaled: bool
    entries: int | None  # the most non-zeros in a chunk, or None for dense input
    y_ndim: int  # 0 without targets
    rule: UpdateRule | None
    goal: Goal


def _odd_lines(size: int) -> int:
    """Rows an odd number of lines apart fall evenly on a cache's sets."""
    return (round_up(size, LINE) // LINE | 1) * LINE


class StageTable:
    """`entries` are the records, and `size` is the bytes of a slice's activations, in which the tensors lie."""

    def __init__(self, layout: PanelLayout, kind: JobKind) -> None:
        architecture, (slices, split, chunk) = layout.architecture, kind.choice
        self._layout, self._kind, self.size = layout, kind, LINE  # no tensor lies at 0
        self.stages = plan.stages_of(architecture, kind.goal, split)[: 1 if kind.task == SCAN else None]
        self._x = x = Tensor("a", 0, architecture.n_in)
        self._listed = kind.entries is not None and architecture.multiplies_input
        self._offsets: dict[Tensor | None, int] = {None: 0}
        self._terms: list[Any] = []
        # Buffers are recycled only going forward. A row must then stay its member's own in all of them.
        self._stride = 0 if kind.goal.backward else max(architecture.sizes[1:])
        for buffer in assign_buffers([stage for _, stage in self.stages], not kind.goal.backward, apart={x}):
            starts = self._listed and buffer == [x]  # of each row's list, and then of each column's
            size = 8 * (chunk + x.width + 2) if starts else chunk * self._row(buffer[0])
            self._offsets |= dict.fromkeys(buffer, self._reserve(size))
        self.lists = self._reserve(32 * (kind.entries or 0) * self._listed)
        joined = (result_of(stage) for stage_kind, stage in self.stages if stage_kind == "join")
        self._partials = {z: self._reserve(slices * chunk * self._row(z)) for z in joined}
        self.entries = memory.allocate(len(self.stages), STAGE)
        for entry, (stage_kind, stage) in zip(self.entries, self.stages, strict=True):
            result = x if stage_kind == "gather" else result_of(stage)
            entry["n_out"], entry["row"] = result.width, self._row(result)
            entry["panel"] = plan.panel_columns(result.width, layout.target)
            if stage_kind in _MATMULS:
                entry["run"] = compiler.numba_function("matmuls", stage_kind)
            for name, value in (self._fields(stage_kind, stage) | self._sharing(stage_kind, stage)).items():
                entry[name] = value

    def _reserve(self, size: int) -> int:
        start, self.size = self.size, self.size + round_up(size, LINE)
        return start

    def _row(self, tensor: Tensor) -> int:
        return _odd_lines(
            (tensor.width if tensor == self._x else self._stride or tensor.width) * self._layout.target.item
        )

    def _link(self, write: compiler.KernelWriter, *settings: object) -> int:
        return kernel(write, self._layout.target, *settings)

    def _sharing(self, stage_kind: plan.Kind, stage: Stage) -> dict[str, Any]:
        (slices, split, _), target = self._kind.choice, self._layout.target
        divided = plan.divided(split, stage_kind, stage)
        fields = {"share": plan.columns_each(divided.width, slices, target) if divided else 0}
        if isinstance(stage, DenseForward) and stage.a in self._partials:
            each = plan.columns_each(stage.a_in.width, slices, target)
            fields |= {"partial": self._partials[stage.a], "n_parts": -(-stage.a_in.width // each)}
        return fields

    def _gather(self) -> dict[str, Any]:
        kind = self._kind
        if kind.entries is None:
            linked = self._link(gather.gather, kind.x_item, kind.scaled)
        else:
            linked = compiler.numba_function("lists", "list_entries" if self._listed else "expand_entries")
        return {
            "run": compiler.numba_function("stages", "gather"),
            "kernel": linked,
            "a": self._offsets[self._x],
        }

    def _fields(self, stage_kind: plan.Kind, stage: Stage) -> dict[str, Any]:
        if stage_kind == "gather":
            return self._gather()
        at, link = self._offsets, self._link
        match stage:
            case DenseForward(block, a_in, a, hidden, slope, skip):
                unit = hidden.unit if hidden else _IDENTITY
                activate = link(epilogues.activate, unit, bool(slope), bool(skip)) if hidden or skip else 0
                own = {"kernel": activate, "a": at[a], "kept": at[slope], "skip": at[skip]}
                return own | self._operands(block, a_in) | _dropout(hidden)
            case RowForward(formula, blocks, a_in, a):
                own = {"run": link(rowwise.row_forward, formula), "a": at[a]}
                return own | self._operands(blocks[0] if blocks else None, a_in)
            case OutputAndCost(last, z, delta):
                if stage_kind == "output":
                    return {"run": link(head.output, last.output), "a": at[z]}
                cost = link(head.cost, last, bool(delta), self._kind.y_ndim == 1) if self._kind.y_ndim else 0
                return {"run": cost, "a": at[z], "delta": at[delta]}
            case DenseBackward(block, above, then):
                own = {"kernel": link(epilogues.hadamard, then.hidden.unit if then.hidden else _IDENTITY)}
                return own | self._operands(block, above) | self._hadamard(then)
            case RowBackward(formula, blocks, a_in, above, terms, then):
                self._terms.append(np.array([at[term] for term in terms if term], np.int64))
                backward = link(rowwise.row_backward, formula, then.hidden and then.hidden.unit, bool(then.skip))
                own = {"run": backward, "above": at[above], "terms": address(self._terms[-1])}
                return own | self._operands(blocks[0] if blocks else None, a_in) | self._hadamard(then)
            case OuterProduct(block, delta, a_in):
                return {"delta": at[delta]} | self._operands(block, a_in)
            case InputGradient(delta):
                return {"run": link(rowwise.input_gradient), "delta": at[delta]}

    def _operands(self, block: Block | None, left: Tensor | None) -> dict[str, Any]:
        fields, layout = {}, self._layout
        if block:
            fields["weights"] = layout.starts[block.number] * layout.target.item
            fields["weights_panel"] = layout.panels[block.number]
        if left:
            fields |= {"left": self._offsets[left], "left_row": self._row(left), "n_in": left.width}
        return fields | ({"listed": self._listed} if left == self._x else {})

    def _hadamard(self, then: Hadamard) -> dict[str, Any]:
        at = self._offsets
        return {"delta": at[then.delta], "skip": at[then.skip], "kept": at[then.kept], **_dropout(then.hidden)}


def _dropout(hidden: Hidden | None) -> dict[str, Any]:
    number, rate = hidden[1:] if hidden else (0, 0.0)
    return {"number": number, "threshold": counters.dropout_threshold(rate), "dropout_scale": 1 / (1 - rate)}
