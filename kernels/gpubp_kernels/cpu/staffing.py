"""Whether the calling thread runs all of a job's slices itself. The bits are the same, so this may follow the clock.

Short steps gain from more threads only while cores pass data quickly, and that is not known beforehand: it depends on
which cores the threads are given, and on what else the machine does.
"""

import math

_WINDOW = 0.003  # seconds of work over which a way is timed
_RETRY = {False: 20, True: 200}  # the slower way waits so many times what its last window lost. Alone varies less.


class Staffing:
    def __init__(self) -> None:
        self.alone = False
        self._cost = {False: math.inf, True: math.inf}  # seconds for a row, in each way's last window
        self._seconds, self._rows = 0.0, 0  # of this window
        self._until_trial = 3 * _WINDOW  # seconds of work before the slower way has another window

    def note(self, seconds: float, rows: int) -> None:
        """Count a job that was run as `alone` says."""
        self._seconds += seconds
        self._rows += rows
        if self._seconds > _WINDOW:
            self._close_window()

    def _close_window(self) -> None:
        cost, alone = self._cost, self.alone
        cost[alone] = self._seconds / self._rows
        if (loss := self._seconds - self._rows * cost[not alone]) > 0:
            self.alone, self._until_trial = not alone, _RETRY[alone] * max(loss, _WINDOW / 4)
        else:
            self._until_trial -= self._seconds
            if self._until_trial < 0:
                self.alone, self._until_trial = not alone, _RETRY[alone] * _WINDOW
        self._seconds, self._rows = 0.0, 0
