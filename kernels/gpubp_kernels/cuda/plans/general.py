"""The general plan: the three fused matmuls as tiled kernels, for any shape, in float32 or float64."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpubp_kernels.backend import HostArray
from gpubp_kernels.cuda import choice, translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import padded
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, ParameterArray, Settings, Stored
from gpubp_kernels.cuda.plans.walker import Walker
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, DenseForward, OuterProduct, Tensor


class GeneralPlan(Walker):
    """Unless the work is layerwise, one launch makes all gradients, after the last delta that reads a weight."""

    def __init__(
        self, state: DeviceState, work: Work, settings: Settings, n_costs: int = 0, recycle: bool = True
    ) -> None:
        super().__init__(state, work, settings, state.architecture.dtype, work.layerwise, n_costs, recycle)
        self._ones = state.send(np.ones(4, self.real))

    def _dense_forward(self, batch: Batch, stage: DenseForward) -> Iterator[Command]:
        yield self._tiled("forward", batch, stage.a, self._forward_code(stage), self._dense_layer(batch, stage))

    def _dense_backward(self, batch: Batch, stage: DenseBackward) -> Iterator[Command]:
        block, above, then = stage
        layers = self._hadamard_layer(batch, then), self._layer(batch, above, block=block, delta=above)
        yield self._tiled("delta", batch, then.delta, self._hadamard_code(then), *layers)

    def _gradients(
        self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue
    ) -> Iterator[Command | Stored]:
        matrices = []
        for block, tensor, a_in in products:
            (*weights, bias), delta = self._block_matrices[block], self._buffers[tensor]
            if a_in:
                matrices.append(weights[0]._replace(left=delta, stride=bias.ld, right=self._array(batch, a_in)))
            matrices.append(bias._replace(left=self._ones, stride=0, right=delta))
        tile = self._gradient_tile(matrices)

        def blocks(matrix: ParameterArray) -> int:
            return choice.tiles(matrix.rows, matrix.ld, tile)

        yield from self._end("gradient", (translate.constants(TILE=tile),), blocks, batch, matrices, epilogue)
        yield from (Stored(product.block) for product in products)

    def _gradient_tile(self, matrices: Sequence[ParameterArray]) -> int:
        default = choice.tile_for([(matrix.rows, matrix.ld) for matrix in matrices], self.limits)
        return self.settings.pick("gradient tile", default, choice.TILES)

    def _most_blocks(self, matrix: ParameterArray) -> int:
        """Beside other matrices, a matrix only gets larger tiles."""
        return max(super()._most_blocks(matrix), choice.tiles(matrix.rows, matrix.ld, self._gradient_tile([matrix])))

    def _tiled(self, name: str, batch: Batch, result: Tensor, code: str, *layers: HostArray) -> Command:
        ld = padded(result.width)
        default = choice.tile_for([(self.work.capacity, ld)], self.limits)
        tile = self.settings.pick(f"{name} tile, {ld} wide", default, choice.TILES)
        kernel = self._kernel(name, translate.constants(TILE=tile), code)
        return self.launch(kernel, choice.tiles(batch.rows, ld, tile), batch.record, *layers)
