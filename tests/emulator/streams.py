"""Stand-ins for CuPy's devices, streams, events and graphs."""

import weakref

from .machine import Capture, EmulatorError, Lane

_machines = []  # the last is in use
_by_pointer = weakref.WeakValueDictionary()


class CUDARuntimeError(RuntimeError):
    pass


def machine():
    return _machines[-1]


def _stack(name):
    return vars(machine().local).setdefault(name, [])


class Device:
    def __init__(self, device=None):
        self.id = machine().device if device is None else int(device)

    def __enter__(self):
        _stack("devices").append(machine().device)
        return self.use()

    def __exit__(self, *args):
        machine().local.device = _stack("devices").pop()

    def use(self):
        if not 0 <= self.id < len(machine().cards):
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        machine().local.device = self.id
        return self

    def synchronize(self):
        machine().wait_for_all()

    @property
    def compute_capability(self):
        return str(machine().cards[self.id].capability)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._mark = None

    def record(self, stream=None):
        (stream or get_current_stream()).record(self)

    def synchronize(self):
        if self._mark and self._mark[0]:
            raise CUDARuntimeError("cudaErrorCapturedEvent")
        machine().wait(self._mark[2] if self._mark else {})


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self._lane = None if null else Lane(machine().device)
        self.ptr = 0 if null else 0x7000_0000_0000 + self._lane.number  # too wide for an int that ctypes guessed at
        _by_pointer[self.ptr] = self

    @property
    def lane(self):
        """The default stream is that of the current device. Any other must be used on its own."""
        device = machine().device
        if self._lane is None:
            return vars(machine()).setdefault(f"default lane {device}", Lane(device))
        if self._lane.device != device:
            raise EmulatorError(f"a stream of device {self._lane.device} is used while device {device} is current")
        return self._lane

    def __enter__(self):
        _stack(f"streams {self.lane.device}").append(self)
        return self

    def __exit__(self, *args):
        _stack(f"streams {self.lane.device}").pop()

    def synchronize(self):
        lane = self._lane or self.lane
        if lane.capture:
            raise CUDARuntimeError(
                "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing"
            )
        machine().wait(lane.clock)

    def record(self, event=None):
        event = event or Event()
        event._mark = machine().mark(self.lane)
        return event

    def wait_event(self, event):
        if event._mark:
            machine().follow(self.lane, event._mark)

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self.lane.capture:
            raise CUDARuntimeError("cudaErrorIllegalState")
        self.lane.capture = Capture(self.lane)

    def end_capture(self):
        capture = self.lane.capture
        for lane in capture.seen:
            lane.capture = None
        if capture.unjoined():
            raise CUDARuntimeError("cudaErrorStreamCaptureUnjoined: capturing stream has unjoined work")
        machine().graphs_made += 1
        return Graph(capture)


Stream.null = Stream(null=True)


class Graph:
    """Its nodes hold addresses and copies of arguments, never arrays."""

    def __init__(self, capture):
        self._capture = capture

    def launch(self, stream=None):
        machine().graphs_launched += 1
        machine().replay(self._capture, (stream or get_current_stream()).lane)


def get_current_stream(device_id=-1):
    entered = _stack(f"streams {machine().device if device_id == -1 else device_id}")
    return entered[-1] if entered else Stream.null


def lane_of(pointer):
    """For libraries, which are given a stream's address."""
    if (pointer or 0) not in _by_pointer:
        raise EmulatorError(f"{pointer:#x} is not a stream")
    return _by_pointer[pointer or 0].lane
