"""Each 64-bit offset in the kernels, past 2^32 values, where neither an int nor an unsigned would reach.

Each function here launches a few blocks of one kernel. It is called twice, with small offsets and with huge ones, and
both calls must leave the same bits. Other tests compare the small with the reference. Huge offsets come about in three
ways, none of which touches much memory:

- The rows of `Scene.matrix` lie far apart.
- A pointer is given as if many values came before those that the kernel is sent to.
- On the emulator alone, only the last blocks of a huge grid run.
"""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from cuda_layers import Bypass
from gpus import on_plan, with_settings
from support import make_data

import gpubp
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda import narrow_tiling
from gpubp_kernels.cuda.records import address, records

ROWS, N, LD = 68, 12, 16  # more rows than a tile is deep; and every layer's width, without and with its padding
NEAR, FAR = 1 << 12, 17 << 22  # values between the matrix's rows. A power of two would survive a wrap, as a modulus.
SKIPPED = 1 << 29  # rows
RECORDS = records(np.dtype(np.float32))
make = RECORDS.make


class Scene:
    """The arrays and records of one launch."""

    def __init__(self, machine, far):
        self._machine, self._gpu, self._rng = machine, gpubp.devices.gpu("cuda"), np.random.default_rng(0)
        self.pitch, self.skipped = (FAR, SKIPPED) if far else (NEAR, 0)
        self._alive, self._watched, self._matrix = [], [], None

    def send(self, host, before=0):
        """A pointer to a copy of `host` on the device, moved back as if `before` values came first."""
        host = np.ascontiguousarray(host)
        self._alive.append(self._gpu.xp.asarray(host.reshape(-1).view(np.uint8)))
        return SimpleNamespace(data=SimpleNamespace(ptr=(self._alive[-1].data.ptr - before * host.itemsize) % 2**64))

    def watch(self, host, before=0):
        """The same for an array that is compared afterwards."""
        pointer = self.send(host, before)
        self._watched.append((self._alive[-1], host.view(np.uint8)))
        return pointer

    def values(self, count, before=0, dtype=np.float32):
        """The same for random values. uint16 stands for bf16."""
        host = self._rng.uniform(0.1, 1, count).astype(np.float32)
        return self.watch(host.view(np.uint16)[1::2].copy() if dtype == np.uint16 else host.astype(dtype), before)

    def matrix(self, column):
        """From that column on, ROWS rows that lie `pitch` apart. The first NEAR values of each are compared."""
        if self._matrix is None:
            try:
                self._matrix = self._gpu.xp.empty((ROWS, self.pitch), np.float32)
            except MemoryError:
                pytest.skip("there is not the memory")
            host = self._rng.uniform(0.1, 1, (ROWS, NEAR)).astype(np.float32)
            self._matrix[:, :NEAR] = self._gpu.xp.asarray(host)
            self._watched.append((self._matrix[:, :NEAR], host))
        return self._matrix[0, column:]

    def rows(self, width, dtype=np.float32):
        """ROWS rows that come after the skipped ones."""
        return self.values(ROWS * width, self.skipped * width, dtype)

    def batch(self, first=0, blocks=0, **route):
        """ROWS rows from row `first` of the batch on, which come after the skipped rows of the data set."""
        step = make("Step", coefficients=[0.5] * 32, scale=0.25, penalty=0.5, y_scale=1)
        sources = self.send(self.skipped + np.arange(ROWS, dtype=np.int32), first)
        labels, weights = self.send(np.zeros(ROWS, np.int32), first), self.values(ROWS, first)
        return make(
            "Batch", step=self.send(step), staged=make("Rows", sources=sources, labels=labels, weights=weights),
            route=self.send(make("Route", y=self.rows(N), **route)), status=self.send(make("Status", stop=9)),
            costs=self.values(ROWS, blocks, np.float64), squares=self.values(ROWS, 0, np.float64), rows=first + ROWS,
        )  # fmt: skip

    def layer(self, ld=LD, **arrays):
        """With random weights, unless `arrays` has them."""
        arrays = {"w": self.values(64 * LD), "b": self.values(128)} | arrays
        return make("Layer", n=N, ld=ld, ld_in=LD, dropout_scale=1, **arrays)

    def kernel(self, name, plan, precision="float32", call="fit", dtype=np.float32, middle=(N,), **settings):
        """The first of that name that a network launches, on a card so small that it gets the largest tiles."""
        found, gpu, launch = {}, self._gpu, self._gpu.launch

        def note(kernel, *arguments):
            found.setdefault(kernel.name + " with a skip" * ("SKIP = true" in "".join(kernel.formulas)), kernel)
            return launch(kernel, *arguments)

        with patch.object(gpu, "limits", gpu.limits._replace(multiprocessors=1)), patch.object(gpu, "launch", note):
            net = on_plan(plan, [N, *middle, N], "gelu", "quadratic", precision=precision)
            if net.precision != precision:
                pytest.skip(f"this GPU has no {precision}")
            x, y = make_data(net, 2)
            if call == "backward":
                net._engine.backward(Data(x, y.astype(dtype)), inputs=True)
            else:
                net.predict(x.astype(dtype)) if call == "predict" else net.fit(x.astype(dtype), y, 1, **settings)
        return found[name]

    def launch(self, kernel, grid, *arguments, skipped_blocks=0):
        if skipped_blocks:
            self._machine.first_block, grid = skipped_blocks, skipped_blocks + grid
        self._gpu.launch(kernel, grid, *arguments)(self._gpu.stream)

    def results(self):
        found = [array.get() for array, _ in self._watched]
        assert any((now != before).any() for now, (_, before) in zip(found, self._watched, strict=True))
        return found


def forward(scene):
    layer = scene.layer(scene.pitch, a_in=scene.values(ROWS * LD), a=scene.matrix(0), kept=scene.matrix(128))
    scene.launch(scene.kernel("forward", "general"), 1, scene.batch(), layer)


def delta(scene):
    layer = scene.layer(scene.pitch, kept=scene.matrix(0), delta=scene.matrix(128))
    above = scene.layer(ROWS, w=scene.matrix(256), delta=scene.values(ROWS * ROWS))
    scene.launch(scene.kernel("delta", "general"), 1, scene.batch(), layer, above)


def activate(scene):
    layer = scene.layer(scene.pitch, a=scene.matrix(0), kept=scene.matrix(128))
    scene.launch(scene.kernel("activate", "library"), 1, scene.batch(), layer, 4)


def hadamard(scene):
    layer = scene.layer(scene.pitch, kept=scene.matrix(0), delta=scene.matrix(128))
    scene.launch(
        scene.kernel("hadamard", "library", middle=[N, N]), (1, ROWS), scene.batch(), layer, 4, scene.matrix(256)
    )


def skips_forward(scene):
    layer = scene.layer(scene.pitch, a_in=scene.values(ROWS * LD), a=scene.matrix(0), skip=scene.matrix(128))
    scene.launch(scene.kernel("forward with a skip", "general", middle=[N, Bypass(N)]), 1, scene.batch(), layer)
    scene.launch(scene.kernel("activate with a skip", "library", middle=[N, Bypass(N)]), 1, scene.batch(), layer, 4)


def rowwise(scene):
    """A block has 64 rows. The way back has a skip and a stored slope."""
    arrays = {"a_in": scene.matrix(0), "above": scene.matrix(16), "terms": [address(scene.matrix(32))]}
    operation = make("RowOperation", parameters=scene.matrix(48), stride=(ROWS - 1) * scene.pitch, **arrays)
    own = {name: scene.matrix(16 * i) for i, name in enumerate(["a", "delta", "skip", "kept"], 4)}
    for name in ("row_forward", "row_backward with a skip"):
        kernel = scene.kernel(name, "general", middle=[N, gpubp.Residual(N)])
        scene.launch(kernel, 2, scene.batch(), operation, scene.layer(scene.pitch, **own))


def input_gradient(scene):
    """The padded rows lie far apart, and then the caller's do."""
    kernel = scene.kernel("input_gradient", "general", call="backward")
    for n, ld, delta, to in [
        (N, scene.pitch, scene.matrix(0), scene.values(ROWS * N)),
        (scene.pitch, LD, scene.values(ROWS * LD), scene.matrix(128)),
    ]:
        scene.launch(kernel, 1, scene.batch(by_input=to), make("Layer", n=n, ld=ld, delta=delta), 4)


def head(scene):
    layer = scene.layer(scene.pitch, a=scene.matrix(0), delta=scene.matrix(128))
    scene.launch(scene.kernel("head", "general"), 1, scene.batch(), layer, None, 16)


def tail(scene):
    """The first block takes all rows, but each has a row of `parts_in`."""
    layer = scene.layer(scene.pitch, a_in=scene.matrix(0), delta=scene.matrix(128))
    below, layer["ld_in"] = scene.layer(scene.pitch, kept=scene.matrix(256), delta=scene.matrix(384)), scene.pitch
    arguments = layer, below, scene.matrix(512), scene.matrix(1024), scene.matrix(640)
    scene.launch(scene.kernel("tail", "library"), ROWS, scene.batch(), *arguments)


def end(scene, kernel, state, blocks=1, **matrix):
    """The first of so many blocks of `gradient` or `finish`."""
    matrices = make("Matrices", starts=[0, blocks], at=[make("ParameterArray", columns=N, penalised=1, **matrix)])
    scene.launch(kernel, 1, scene.batch(), make("DeviceState", **state), matrices)


def gradient(scene):
    operands = {"left": scene.matrix(0), "stride": scene.pitch, "right": scene.matrix(128)}
    state = {"slots": scene.matrix(256), "size": 128}
    end(scene, scene.kernel("gradient", "general"), state, rows=ROWS, ld=scene.pitch, **operands)


def finish_a_huge_matrix(scene):
    """There are so many blocks that the first comes to the start of each row."""
    state, matrix = {"slots": scene.matrix(1024), "size": 1024}, {"rows": ROWS, "ld": scene.pitch, "parts": 1}
    end(scene, scene.kernel("finish", "library"), state, scene.pitch // 1024, right=scene.matrix(0), **matrix)


def finish_a_huge_matrix_in_bf16(scene):
    """A row of the gradient is one of the scene's, and a row of the parameters is two."""
    with with_settings({"bf16 gradient": 1}):
        kernel = scene.kernel("finish", "library", "bf16")
    state = {"slots": scene.matrix(1024), "size": 1024, "rounded": scene.matrix(512)}
    matrix = {"rows": ROWS // 2, "ld": 2 * scene.pitch, "parts": 1, "rounded": 1}
    end(scene, kernel, state, scene.pitch // 512, right=scene.matrix(0), **matrix)


def finish_a_huge_matrix_in_parts(scene):
    state, matrix = {"slots": scene.matrix(1024), "size": 128}, {"rows": ROWS, "ld": scene.pitch, "stride": 128}
    end(scene, scene.kernel("finish", "library"), state, scene.pitch // 128, right=scene.matrix(0), parts=2, **matrix)


def finish_parts_and_moments_far_apart(scene):
    state = {"slots": scene.matrix(128), "size": 33 * scene.pitch, "rounded": scene.values(LD, 0, np.uint16)}
    parts = {"right": scene.matrix(0), "parts": ROWS, "stride": scene.pitch}
    end(scene, scene.kernel("finish", "library", "bf16"), state, rows=1, ld=LD, **parts)


def finish_after_many_parameters(scene):
    offset = LD * scene.skipped
    state = {"slots": scene.values(3 * LD, offset), "size": LD, "rounded": scene.values(LD, offset, np.uint16)}
    matrix = {"offset": offset, "rows": 1, "ld": LD, "right": scene.values(LD), "parts": 1}
    end(scene, scene.kernel("finish", "library", "bf16"), state, **matrix)
    state = {"gradient": scene.values(LD, offset), "accumulate": 1}
    end(scene, scene.kernel("finish", "library", clip_norm=1), state, **matrix)


def narrow_in_place(scene):
    layers = make("Layers", at=[scene.layer(), scene.layer()])
    arguments = scene.batch(x=scene.rows(N)), layers, scene.matrix(0), scene.pitch
    scene.launch(scene.kernel("narrow", "narrow", "bf16"), ROWS, *arguments)


def stage(scene, source, to, route, steps, rows, skipped_blocks=0):
    """With four lanes to a row, so that a block has 64 rows."""
    records = {"steps": scene.send(np.zeros(steps, RECORDS["Step"])), "route": scene.send(make("Route"))}
    source, to = make("Source", item_size=4, n_in=N, **source), make("Staging", ld=LD, capacity=1, **records, **to)
    arguments = source, to, make("Route", **route), None, steps, rows, 4
    scene.launch(scene.kernel("stage", "general"), 2, *arguments, skipped_blocks=skipped_blocks)


def staged_rows(scene, before=0):
    return make("Rows", **{name: scene.send(np.zeros(ROWS, np.int32), before) for name in RECORDS["Rows"].names})


def stage_late_rows_far_apart(scene, source=None):
    """Each row is a step's batch."""
    table = np.stack([make("Step", position=scene.skipped + row, rows=1) for row in range(ROWS)])
    to = {"x": scene.matrix(0), "stride": scene.pitch, "staged": staged_rows(scene)}
    stage(scene, source or {"x": scene.rows(N)}, to, {"table": scene.send(table)}, ROWS, 1)


def stage_late_sparse_rows(scene):
    starts = scene.send(N * (scene.skipped + np.arange(ROWS + 1)), scene.skipped)
    columns = scene.send(np.arange(ROWS * N, dtype=np.int32) % N, scene.skipped * N)
    stage_late_rows_far_apart(scene, {"x": scene.rows(N), "starts": starts, "columns": columns})


def stage_a_huge_batch(scene):
    rows, to = scene.skipped + ROWS, {"x": scene.rows(LD), "staged": staged_rows(scene, scene.skipped)}
    route = {"table": scene.send(make("Step", rows=rows))}
    stage(scene, {"x": scene.rows(N)}, to, route, 1, rows, scene.skipped // 64)


def tally_a_late_step(scene):
    table = scene.watch(np.stack([make("Step", penalty=1)] * ROWS), scene.skipped)
    route, status = scene.send(make("Route", table=table)), scene.send(make("Status", stop=9))
    sums = {"costs": scene.rows(LD, np.float64), "squares": scene.rows(2 * N)}  # a Squares is two values
    first = make("Batch", step=table, route=route, status=status, **sums)
    scene.launch(scene.kernel("reduce_costs", "general"), ROWS, first, LD, N, skipped_blocks=scene.skipped)


def head_of_a_huge_batch(scene):
    blocks, layer = scene.skipped // 16, scene.layer(a=scene.rows(LD), delta=scene.rows(LD))
    batch = scene.batch(scene.skipped, blocks, outputs=scene.rows(N))
    scene.launch(scene.kernel("head", "general"), ROWS // 16 + 1, batch, layer, None, 16, skipped_blocks=blocks)


def tail_of_a_huge_batch(scene):
    kernel, blocks = scene.kernel("tail", "library", call="predict"), scene.skipped // 128
    batch, layer = scene.batch(scene.skipped, blocks, outputs=scene.rows(N)), scene.layer(a_in=scene.rows(LD))
    scene.launch(kernel, 1, batch, layer, make("Layer"), scene.matrix(0), None, None, skipped_blocks=blocks)


def rows_of_a_huge_batch(scene):
    hidden = scene.layer(**{name: scene.rows(LD) for name in ("a_in", "a", "kept", "delta")})
    layers = make("Layers", at=[hidden, scene.layer(delta=scene.rows(LD))])
    batch = scene.batch(scene.skipped, scene.skipped, outputs=scene.rows(N))
    scene.launch(scene.kernel("rows", "small"), ROWS // 2, batch, layers, skipped_blocks=scene.skipped // 2)


def narrow_on_a_huge_batch(scene):
    kernel = scene.kernel("narrow", "narrow", "bf16", "predict", np.float64)
    blocks = scene.skipped // (kernel.threads // 2)  # a warp has 16 rows
    layers = make("Layers", at=[scene.layer(a_in=scene.rows(LD, np.uint16)), scene.layer()])
    batch = scene.batch(scene.skipped, blocks, outputs=scene.rows(N))
    scene.launch(kernel, 1, batch, layers, None, 0, skipped_blocks=blocks)


def narrow_off_chip_on_a_huge_batch(scene):
    with patch.object(narrow_tiling, "_NARROW_WIDTH", 0):  # so that nothing fits on chip
        kernel, blocks = scene.kernel("narrow_off_chip", "narrow", "bf16"), scene.skipped // 128
    hidden = scene.layer(**{name: scene.rows(LD, np.uint16) for name in ("a_in", "a", "kept", "delta")})
    layers = make("ManyLayers", at=[hidden, scene.layer(delta=scene.rows(LD, np.uint16))])
    xp = gpubp.devices.gpu("cuda").xp
    arrays = xp.asarray(np.full(64 * LD, 0x3E00, np.uint16)), None, xp.empty((blocks + 1, 2, 128), np.float32)
    scene.launch(kernel, 1, scene.batch(scene.skipped, blocks), layers, *arrays, 0, skipped_blocks=blocks)


def round_many_parameters(scene):
    state = make(
        "DeviceState", slots=scene.rows(LD), rounded=scene.rows(LD, np.uint16), size=(scene.skipped + ROWS) * LD
    )
    kernel = scene.kernel("round_parameters", "library", "bf16")
    scene.launch(kernel, 2, state, skipped_blocks=scene.skipped * LD // 1024)


def assert_same_near_and_far(machine, launch):
    if machine:
        machine.cards = [replace(machine.cards[0], memory=1 << 35)]
    results = []
    for far in (False, True):
        launch(scene := Scene(machine, far))
        results.append(scene.results())
    del scene
    gpubp.devices.gpu("cuda").xp.get_default_memory_pool().free_all_blocks()  # for other processes on the card
    for near, far in zip(*results, strict=True):
        np.testing.assert_array_equal(far.view(np.uint8), near.view(np.uint8))


@pytest.mark.parametrize(
    "launch",
    [
        forward, delta, activate, hadamard, head, gradient, finish_a_huge_matrix, finish_a_huge_matrix_in_parts,
        finish_parts_and_moments_far_apart, finish_after_many_parameters, narrow_in_place, stage_late_rows_far_apart,
        stage_late_sparse_rows, skips_forward, rowwise, input_gradient, tail, finish_a_huge_matrix_in_bf16,
    ],
)  # fmt: skip
def test_a_few_blocks_reach_far(cuda, launch):
    assert_same_near_and_far(cuda, launch)


@pytest.mark.parametrize(
    "launch",
    [
        stage_a_huge_batch, tally_a_late_step, head_of_a_huge_batch, rows_of_a_huge_batch, narrow_on_a_huge_batch,
        narrow_off_chip_on_a_huge_batch, round_many_parameters, tail_of_a_huge_batch,
    ],
)  # fmt: skip
def test_the_last_blocks_of_a_huge_grid(machine, launch):
    assert_same_near_and_far(machine, launch)
