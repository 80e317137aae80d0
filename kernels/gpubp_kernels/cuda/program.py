"""A fixed list of commands, which becomes a CUDA graph once it proves to be repeated."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from gpubp_kernels.backend import FallbackWarning
from gpubp_kernels.cuda.gpu import Command, Gpu, Stream


class Streams:
    """One engine's streams besides the caller's. Each is made when first needed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._made: dict[str, Stream] = {}

    def named(self, purpose: str) -> Stream:
        if purpose not in self._made:
            self._made[purpose] = self._gpu.new_stream()
        return self._made[purpose]

    @cached_property
    def _event(self) -> Any:
        return self._gpu.new_event()

    def aside(self, commands: Iterable[Command]) -> Command:
        """Run `commands` after all that came before, and beside all that follows, up to the next `join`."""
        side, event, commands = self.named("side"), self._event, list(commands)

        def fork(stream: Stream) -> None:
            side.wait_event(stream.record(event))
            for command in commands:
                command(side)

        return fork

    def join(self) -> Command:
        side, event = self.named("side"), self._event
        return lambda stream: stream.wait_event(side.record(event))

    def wait(self) -> None:
        for stream in self._made.values():
            stream.synchronize()


class Program:
    """The first run launches each command, which also lets libraries load what they need. The second captures them.

    A graph keeps no memory alive, so whoever owns the program must own every array that it touches.
    """

    def __init__(self, commands: Iterable[Command], streams: Streams) -> None:
        self._commands, self._streams = list(commands), streams
        self.start_afresh()

    def start_afresh(self) -> None:
        self._has_run, self._capture = False, True
        self._graph: Any = None

    def run(self, stream: Stream) -> None:
        if self._graph is None and self._has_run and self._capture:
            try:
                self._graph = self._captured()
            except RuntimeError as error:  # as when another thread waits for the whole device. Nothing has run.
                self._capture = False
                message = f"gpubp could not capture a CUDA graph, so it launches kernels one by one: {error}"
                warnings.warn(message, FallbackWarning, stacklevel=2)
        if self._graph is None:
            self._launch(stream)
            self._has_run = True
        else:
            self._graph.launch(stream)

    def _launch(self, stream: Stream) -> None:
        for command in self._commands:
            command(stream)

    def _captured(self) -> Any:
        stream = self._streams.named("capture")  # the caller's may be the default stream, which cannot capture
        stream.begin_capture()
        try:
            self._launch(stream)
        except BaseException:
            with suppress(RuntimeError):  # the capture must end, and the first error says more
                stream.end_capture()
            raise
        return stream.end_capture()
