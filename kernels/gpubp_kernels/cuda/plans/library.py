"""The library plan: cuBLASLt for large matmuls, and fused kernels for all that lies between them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from gpubp_kernels import formulas
from gpubp_kernels.architecture import Block
from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import cublaslt
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import padded
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Settings, Stored
from gpubp_kernels.cuda.plans.library_user import LibraryUser
from gpubp_kernels.cuda.plans.walker import Walker, outer_products
from gpubp_kernels.cuda.source import BF16
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, DenseForward, Hadamard, OuterProduct, Stage
from gpubp_kernels.symbolic import ops

_RELU = ops.maximum(formulas.Z, 0)


class LibraryPlan(Walker, LibraryUser):
    """Gradients are made in turns, from the top down. A turn has at most one matrix, and the vectors just above it."""

    def __init__(self, state: DeviceState, work: Work, settings: Settings) -> None:
        self.keeps_rounded = state.architecture.precision == "bf16"
        super().__init__(state, work, settings, BF16 if self.keeps_rounded else state.architecture.dtype, True)
        self._turns = [products for run in self._runs if (products := outer_products(run))]
        self._turn_of = {product.block: turn for turn, products in enumerate(self._turns) for product in products}
        carried = [stage.then for stage in self.stages if isinstance(stage, DenseBackward)]
        self._finished = {
            then.delta for then in carried if then.skip or then.kept
        }  # by `hadamard`, which sums them too
        self._column_parts = {
            tensor: state.gpu.xp.empty((self._strips(work.capacity, tensor)[0][1], padded(tensor.width)), self.real)
            for tensor in sorted(self._finished | {product.delta for product in outer_products(self.stages)})
        }

    def isolated(self, batch: Batch, stage: Stage, epilogue: Epilogue) -> Iterator[Command]:
        if isinstance(stage, OuterProduct):
            yield from self._weight_gradient(batch, stage, epilogue)
            yield from self._end_turn(batch, [stage], epilogue)
        else:
            yield from self._commands(batch, stage)

    def _dense_forward(self, batch: Batch, stage: DenseForward) -> Iterator[Command]:
        block, a_in, z = stage.block, self._array(batch, stage.a_in), self._array(batch, stage.a)
        weights = self.state.layout.weights(self._parameters, block)
        if self._has_relu_epilogue(stage) and self.settings.pick("epilogue", 1, (0, 1)):
            bias = self.state.layout.bias(self._parameters, block)
            with suppress(cublaslt.NoAlgorithmError):
                yield self._matmul("forward", block, a_in, weights, z, transpose_right=True, relu_bias=bias)
                return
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
        yield self._matmul("delta", block, self._array(batch, above), weights, self._array(batch, then.delta))
        if then.delta in self._finished:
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
        for tensor in dict.fromkeys(product.delta for product in products if product.delta not in self._finished):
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
            gradient = self._gradient(block, epilogue)
            yield self._matmul(
                "gradient", block, delta, a_in, gradient, transpose_left=True, accumulate=epilogue.accumulate
            )

    def _end_turn(self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue) -> Iterator[Command]:
        matrices = []
        for block, delta, a_in in products:
            *weights, bias = self._block_matrices[block]
            (_, parts), _ = self._strips(batch.rows, delta)
            matrices.append(bias._replace(right=self._column_parts[delta], parts=parts, stride=bias.ld))
            if a_in and epilogue.mode != "STORE":  # the matmul has stored the weights' gradient
                matrices.append(weights[0]._replace(right=self._gradient(block, epilogue)))
        return self._finish(batch, matrices, epilogue)

    def _hadamard(self, batch: Batch, then: Hadamard) -> Command:
        grid, across = self._strips(batch.rows, then.delta)
        kernel, layer = self._kernel("hadamard", self._hadamard_code(then)), self._hadamard_layer(batch, then)
        return self.launch(kernel, grid, batch.record, layer, across, self._column_parts[then.delta])

    def _gradient(self, block: Block, epilogue: Epilogue) -> Array:
        """Where dW goes. An update needs only two turns' at a time."""
        if epilogue.mode == "STORE":
            return self.state.layout.weights(self.state.gradient, block)
        ld, ld_in = padded(block.n_out), padded(block.n_in)
        return self._passing_gradients[self._turn_of[block] % 2][: ld * ld_in].reshape(ld, ld_in)

    @cached_property
    def _passing_gradients(self) -> list[Array]:
        sizes = [max(padded(block.n_out) * padded(block.n_in) for block, _, _ in turn) for turn in self._turns]
        return [self.state.gpu.xp.empty(max(sizes[parity::2], default=0), self.real) for parity in (0, 1)]

    def _has_relu_epilogue(self, stage: DenseForward) -> bool:
        """Bias and ReLU are the one epilogue that cuBLASLt's fastest tensor-core kernels all have built in.

        It may turn NaN into 0. In training an overflow still shows in the gradient; in a prediction it might not.
        """
        relu = stage.hidden is not None and stage.hidden.unit.value is _RELU
        return relu and self.work.goal.backward and self.state.architecture.precision in ("tf32", "bf16")

    @property
    def _parameters(self) -> Array:
        return self.state.rounded if self.keeps_rounded else self.state.slots[0]
