"""The general plan: the three fused matmuls as tiled kernels, for any shape and precision."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from gpubp_kernels.backend import HostArray
from gpubp_kernels.cuda import general_tiling, translate
from gpubp_kernels.cuda.general_tiling import Matmuls
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import padded
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, ParameterArray, Settings, Stored
from gpubp_kernels.cuda.plans.walker import Walker, outer_products
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, DenseForward, OuterProduct, Tensor

_UPDATE_MOVES = 6  # values for each parameter: Adam reads and writes it and two moments


class GeneralPlan(Walker):
    """Unless the work is layerwise, one launch makes all gradients, after the last delta that reads a weight.

    Arrays are float32 in tf32 and bf16 too. The tiles round what they read, so no copy of the weights is kept.
    """

    def __init__(
        self, state: DeviceState, work: Work, settings: Settings, n_costs: int = 0, recycle: bool = True
    ) -> None:
        super().__init__(state, work, settings, state.architecture.dtype, work.layerwise, n_costs, recycle)
        self._ones = state.send(np.ones(4, self.real))

    def _dense_forward(self, batch: Batch, stage: DenseForward) -> Iterator[Command]:
        code, layer = self._forward_code(stage), self._dense_layer(batch, stage)
        yield self._tiled("forward", batch, stage.a_in, stage.a, code, layer)

    def _dense_backward(self, batch: Batch, stage: DenseBackward) -> Iterator[Command]:
        block, above, then = stage
        layers = self._hadamard_layer(batch, then), self._layer(batch, above, block=block, delta=above)
        yield self._tiled("delta", batch, above, then.delta, self._hadamard_code(then), *layers)

    def _gradients(
        self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue
    ) -> Iterator[Command | Stored]:
        matrices = []
        for block, tensor, a_in in products:
            (*weights, bias), delta = self._block_matrices[block], self._buffers[tensor]
            if a_in:
                matrices.append(weights[0]._replace(left=delta, stride=bias.ld, right=self._array(batch, a_in)))
            matrices.append(bias._replace(left=self._ones, stride=0, right=delta))
        tile = self._gradient_tiles[matrices[0].offset]

        def blocks(matrix: ParameterArray) -> int:
            return general_tiling.tiles(matrix.rows, matrix.ld, tile)

        code = self._tile_code(tile, self.work.capacity)
        yield from self._end("gradient", (code,), blocks, batch, matrices, epilogue, self._shared)
        yield from (Stored(product.block) for product in products)

    @cached_property
    def _gradient_tiles(self) -> dict[int, int]:
        """By each matrix's offset. Neighbouring outer products share a launch, and so a tile."""
        tiles: dict[int, int] = {}
        for _, run in groupby(self.stages, lambda stage: isinstance(stage, OuterProduct)):
            matrices = [matrix for product in outer_products(list(run)) for matrix in self._describe(product.block)]
            if shapes := [(matrix.rows, matrix.ld) for matrix in matrices]:
                tile = self._tile("gradient tile", Matmuls(shapes, self.work.capacity, self._precision, _UPDATE_MOVES))
                tiles |= {matrix.offset: tile for matrix in matrices}
        return tiles

    def _most_blocks(self, matrix: ParameterArray) -> int:
        tile = self._gradient_tiles.get(matrix.offset)
        return max(super()._most_blocks(matrix), general_tiling.tiles(matrix.rows, matrix.ld, tile) if tile else 0)

    def _tiled(self, name: str, batch: Batch, left: Tensor, result: Tensor, code: str, *layers: HostArray) -> Command:
        inner, ld = padded(left.width), padded(result.width)
        tile = self._tile(f"{name} tile, {ld} wide", Matmuls([(self.work.capacity, ld)], inner, self._precision))
        kernel = self._kernel(name, self._tile_code(tile, inner), code, shared=self._shared)
        return self.launch(kernel, general_tiling.tiles(batch.rows, ld, tile), batch.record, *layers)

    def _tile(self, setting: str, launch: Matmuls) -> int:
        default = general_tiling.tile_for(launch, self.limits)
        return self.settings.pick(setting, default, general_tiling.sizes(self._precision))

    def _tile_code(self, tile: int, inner: int) -> str:
        precision, stages = self._precision, general_tiling.stages(self.limits)
        span = general_tiling.span(tile, inner, precision)
        return translate.constants(
            TILE=tile, SPAN=span, STAGES=stages, TF32=precision == "tf32", BF16=precision == "bf16"
        )

    @property
    def _precision(self) -> str:
        """Of the matmuls."""
        return self.state.architecture.precision

    @property
    def _shared(self) -> int:
        return general_tiling.stages(self.limits) * general_tiling.STAGE_BYTES
