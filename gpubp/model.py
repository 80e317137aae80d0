"""A network's parameters on a device, and reading, replacing, moving and saving them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn, Self
from weakref import WeakSet

import numpy as np
from threadpoolctl import threadpool_limits

from gpubp import devices, model_file
from gpubp.activations import Activation
from gpubp.arguments import flag, one_of, whole
from gpubp.costs import Cost
from gpubp.data import inputs
from gpubp.errors import DeviceError
from gpubp.state import ModelState, blaming
from gpubp.training import distributed
from gpubp.training.distributed import Ranks
from gpubp.training.loop import Pace, start_optimizer
from gpubp.training.prepared import PreparedTrainer
from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Engine

_living: WeakSet[Model] = WeakSet()


class _Copies(list[HostArray]):
    """A list that refuses what would look like a change to the network. Its copies are plain lists."""

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "a network's weights and biases are copies, so assigning to one would change nothing: edit "
            "list(net.weights) and list(net.biases), and give them to net.set_parameters"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _NamedCopies(dict[str, HostArray]):
    """The same for a dict."""

    def __setitem__(self, name: str, value: Any) -> NoReturn:
        raise TypeError(
            "a network's parameters are copies, so assigning to one would change nothing: give "
            "{name: value} to net.set_parameters"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Model:
    """All of a `Network` that does not involve data. One lock lets threads share it."""

    _any_seed = False  # whether the seed was drawn at random, so that a checkpoint's may replace it

    def __init__(self, state: ModelState, device: str, engine: str, threads: int | None, autotune: bool) -> None:
        self._mutex = threading.RLock()
        self._lock: AbstractContextManager[object] = self._mutex
        self._engine_name = one_of("engine", engine, devices.ENGINES)
        self._threads = None if threads is None else whole("threads", threads)
        self._autotune = flag("autotune", autotune)
        self._scaling: HostArray | None = None
        self._predictor: Callable[[HostArray], HostArray] | None = None  # for this engine and scaling
        self._trainer: PreparedTrainer | None = None  # for this engine and progress
        self.attachments: dict[str, model_file.Contents] = state.attachments
        self._any_gpu = device in ("auto", "cuda")  # so a rank may take another
        self._start(state, devices.resolve(device), self._threads)
        _living.add(self)

    def _recover_from_fork(self) -> None:
        """In a forked child, replace the lock and the engine if another thread of the parent was using them."""
        if self._mutex.acquire(blocking=False):
            self._mutex.release()
        elif not self._gpu:
            self._lock = self._mutex = threading.RLock()
            self._start(self._state(), self._device, self._engine_threads)

    @classmethod
    def _from_contents(
        cls,
        contents: model_file.Contents,
        source: object,
        device: str,
        engine: str,
        threads: int | None,
        autotune: bool,
    ) -> Self:
        with blaming(source):
            state = ModelState.from_contents(contents)
        net = cls.__new__(cls)
        Model.__init__(net, state, device, engine, threads, autotune)
        return net

    def _start(self, state: ModelState, device: str, threads: int | None) -> None:
        """Load `state` into a new engine. If that fails, nothing has changed."""
        architecture = state.blueprint.architecture
        self._load_state(state, devices.make_engine(architecture, device, self._engine_name, threads, self._autotune))
        self._device, self._gpu, self._engine_threads = device, device != "cpu", threads
        self._lock = devices.OnGpu(self._mutex, device) if self._gpu else self._mutex

    def _restore(self, state: ModelState) -> None:
        """Load an earlier `state` of this network. Attachments that it has now are kept."""
        self._load_state(state, self._engine)
        self.attachments = state.attachments | self.attachments

    def _load_state(self, state: ModelState, engine: Engine) -> None:
        engine.reset_moments(len(state.slots) - 1)
        for slot, flat in enumerate(state.slots):
            engine.write(slot, flat)
        engine.steps = state.steps
        self._engine, self._dtype = engine, engine.architecture.dtype
        self._blueprint, self._progress, self._pace = state.blueprint, replace(state.progress), Pace()
        self.scaling, self._trainer = state.scaling, None

    def _current_engine(self) -> Engine:
        return self._engine

    def _state(self) -> ModelState:
        with self._lock:
            slots = [self._engine.read(slot) for slot in range(max(1, len(self._progress.optimizer)))]
            progress = replace(self._progress)
            return ModelState(self._blueprint, slots, self._engine.steps, progress, self._scaling, self.attachments)

    @contextmanager
    def _in_process_group(self, comm: Any) -> Iterator[Ranks]:
        """Join the process group for a block: take this rank's GPU or share of the cores, and rank 0's state."""
        with distributed.of(comm).together() as group, ExitStack() as limits:
            setting = {"engine": self.engine, "kind of device": self._device.partition(":")[0]}
            group.require_same(self._blueprint.describe() | {"seed": None} | setting)
            device = group.own_gpu() if self._gpu and self._any_gpu else self._device
            threads = self._threads or group.own_threads()
            if (device, threads) != (self._device, self._engine_threads):
                self._start(self._state(), devices.resolve(device), threads)
                limits.enter_context(self._lock)  # which selects the new GPU
            if self.engine == "array":
                limits.enter_context(threadpool_limits(threads, "blas"))
            counts = repr((self.seed, self.steps, self._progress)).encode()
            if not group.all_have(counts, self._engine.read(0), b"" if self._scaling is None else self._scaling):
                self._restore(ModelState.from_contents(group.from_first(lambda: self._state().to_contents())))
            yield group

    # Parameters

    @property
    def weights(self) -> list[HostArray]:
        """Read-only copies of the dense layers' matrices, each (n_out, n_in)."""
        return _Copies(self.architecture.split(self._read_only())[0])

    @property
    def biases(self) -> list[HostArray]:
        """Read-only copies, each (n_out,)."""
        return _Copies(self.architecture.split(self._read_only())[1])

    @property
    def parameters(self) -> dict[str, HostArray]:
        """Read-only copies of all parameters, by their names in the model file."""
        return _NamedCopies(self.architecture.named(self._read_only()))

    def _read_only(self) -> HostArray:
        with self._lock:
            flat = self._engine.read(0)
        flat.flags.writeable = False
        return flat

    def set_parameters(self, weights: Sequence[Any] | Mapping[str, Any], biases: Sequence[Any] | None = None) -> None:
        """Replace all weights and biases, or else the parameters that a dict names. The optimizer's state stays."""
        if isinstance(weights, Mapping) != (biases is None):
            raise TypeError("set_parameters takes a list of weights and a list of biases, or one dict by name")
        with self._lock:
            architecture, flat = self.architecture, self._engine.read(0)
            for name, view, value in _destinations(architecture, flat, weights, biases):
                array = inputs.as_array(name, value)
                if array.shape != view.shape:
                    raise ValueError(f"{name} must have shape {view.shape}, not {array.shape}")
                view[...] = inputs.finite_as(name, array, self._dtype)
            self._engine.write(0, flat)

    def reset_optimizer(self) -> None:
        """Forget the optimizer's state and where the schedule stands, so that the next `fit` starts both afresh."""
        with self._lock:
            start_optimizer(self._engine, self._progress, ())
            self._progress.follow(None, self._engine.steps)

    @property
    def scaling(self) -> HostArray | None:
        """The stored input stage, as rows (centre, factor): the first layer sees `(x - centre) * factor`."""
        return self._scaling

    @scaling.setter
    def scaling(self, value: Any) -> None:
        if value is not None:
            value = inputs.finite_as("scaling", inputs.as_array("scaling", value), np.dtype(np.float64)).copy()
            if value.shape != (2, self.layers[0]):
                raise ValueError(f"scaling must have shape (2, {self.layers[0]}), not {value.shape}")
            value.flags.writeable = False
        with self._lock:
            self._scaling, self._predictor = value, None

    # What the network is

    @property
    def layers(self) -> tuple[Any, ...]:
        return self._blueprint.layers

    @property
    def architecture(self) -> Architecture:
        """The list of operations and the parameter table, for engines and exporters."""
        return self._blueprint.architecture

    @property
    def activations(self) -> tuple[Activation, ...]:
        return self._blueprint.activations

    @property
    def output(self) -> Activation:
        return self._blueprint.output

    @property
    def cost(self) -> Cost:
        return self._blueprint.cost

    @property
    def device(self) -> str:
        """Where the network is: "cpu" or "cuda:N"."""
        return self._device

    @property
    def precision(self) -> str:
        """The precision really in use on this device."""
        return self._engine.precision

    @property
    def engine(self) -> str:
        return self._engine_name

    @property
    def plan(self) -> str | None:
        """The GPU's plan that last trained the network, or else that last ran it. None on the other engines."""
        return self._engine.plan

    @property
    def seed(self) -> int:
        return self._blueprint.seed

    @property
    def epochs(self) -> int:
        """The epochs trained in the network's life."""
        return self._progress.epochs

    @property
    def steps(self) -> int:
        """The steps taken in the network's life."""
        return self._engine.steps

    def __repr__(self) -> str:
        hidden, plan = list(self.activations), f", plan={self.plan!r}" if self.plan else ""
        activation = hidden[0] if len(set(hidden)) == 1 else hidden
        return (
            f"Network({list(self.layers)}, activation={activation!r}, cost={self.cost!r}, output={self.output!r}, "
            f"device={self.device!r}, precision={self.precision!r}, engine={self.engine!r}{plan})"
        )

    # Moving and saving

    def to(self, device: str) -> Self:
        """Move the network and its optimizer state to `device`, and return it."""
        with self._lock:
            if (resolved := devices.resolve(device)) != self._device:
                self._start(self._state(), resolved, self._threads)
            self._any_gpu = device in ("auto", "cuda")
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network with its optimizer and random state. A file already at `path` is replaced atomically."""
        model_file.write(path, self._state().to_contents())

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._device, self._engine_name, self._threads, self._autotune
        return _unpickle, (type(self), self._state().to_contents(), *settings), {"_any_seed": self._any_seed}


def _destinations(
    architecture: Architecture, flat: HostArray, weights: Any, biases: Any
) -> Iterator[tuple[str, HostArray, Any]]:
    """For each array given to `set_parameters`: its name in messages, its place in `flat`, and itself."""
    if biases is None:
        views = architecture.named(flat)
        yield from ((one_of("parameter", name, views), views[name], value) for name, value in weights.items())
        return
    for kind, own, values in zip(("weights", "biases"), architecture.split(flat), (weights, biases), strict=True):
        if len(values) != len(own):
            raise ValueError(f"{kind} must be a list of {len(own)} arrays, one for each layer, not {len(values)}")
        yield from ((f"{kind}[{layer}]", *pair) for layer, pair in enumerate(zip(own, values, strict=True)))


def _unpickle(
    kind: type[Model],
    contents: model_file.Contents,
    device: str,
    engine: str,
    threads: int | None,
    autotune: bool = False,
) -> Model:
    try:
        devices.resolve(device)
    except DeviceError:  # pickled on a machine with another set of GPUs
        device = "auto"
    return kind._from_contents(contents, "the pickle", device, engine, threads, autotune)


def _after_fork() -> None:
    for model in list(_living):
        model._recover_from_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
