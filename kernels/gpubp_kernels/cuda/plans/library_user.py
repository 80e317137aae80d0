"""What the plans that call cuBLASLt share: its matmuls, and the bf16 copy of the parameters."""

from typing import Any

from gpubp_kernels.architecture import Block
from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import cublaslt
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div, padded
from gpubp_kernels.cuda.plans.base import BLOCKS_PER_MULTIPROCESSOR, Plan

_ALGORITHMS = range(6)  # cuBLASLt's suggestions that are worth timing


class LibraryUser(Plan):
    def prepare(self) -> None:
        state = self.state
        if self.keeps_rounded and not state.rounded_is_current:
            record = self.make("DeviceState", slots=state.slots, rounded=state.rounded, size=state.layout.size)
            blocks = min(ceil_div(state.layout.size, 4 * 256), BLOCKS_PER_MULTIPROCESSOR * self.limits.multiprocessors)
            self.launch(self._kernel("round_parameters"), blocks, record)(state.gpu.stream)
            state.rounded_is_current = True

    @property
    def _matmul_rows(self) -> int:
        """The most that one matmul is given."""
        return self.work.capacity

    def _matmul(self, kind: str, block: Block, left: Array, right: Array, result: Array, **options: Any) -> Command:
        """`left` has a row for each of the batch's. A short batch is another problem, with other suggestions."""
        state, shape = self.state, f"{padded(block.n_in)} to {padded(block.n_out)}"
        if len(left) == self._matmul_rows:
            options["rank"] = self.settings.pick(f"{kind} algorithm, {shape}", 0, _ALGORITHMS)
        return cublaslt.LibraryMatmul(
            state.gpu.library, state.architecture.precision, state.library_workspace, left, right, result, **options
        )
