"""Finding each task its plan: the one that `choice` or `tuning` prefers, among those that prove right on this GPU."""

import warnings
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress

from gpubp_kernels.backend import DeviceError, FallbackWarning
from gpubp_kernels.cuda import choice, self_check, trial, tuning
from gpubp_kernels.cuda.cublaslt import NoAlgorithmError
from gpubp_kernels.cuda.executor import Executor, PlanChoice, ProgramSpec, Update
from gpubp_kernels.cuda.layout import power_of_two
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.trial import Task
from gpubp_kernels.cuda.work import Work

_KEPT_EXECUTORS, _KEPT_FINDINGS = 4, 256
_PASSED = "passed"  # any other verdict names a fault

Key = tuple[object, ...]


class Selector:
    """One network's executors.

    `doubted` is a plan to try before all others, and to check whatever the ledger says of it.
    """

    doubted: str | None = None

    def __init__(self, state: DeviceState, autotune: bool) -> None:
        self._state, self._autotune = state, autotune
        self.executors: dict[tuple[Work, PlanChoice], Executor] = {}
        self.generation = 0  # an executor from an earlier one may no longer be used
        self.stepped_down = False  # whether a plan that failed was passed over for the last task
        self.faults: dict[str, str] = {}  # the first of each plan
        self._choices: dict[tuple[Task, frozenset[str]], PlanChoice | None] = {}
        self._verdicts: dict[Key, str] = {}

    def forget_executors(self) -> None:
        self.executors.clear()
        self.generation += 1

    def executor(self, task: Task, heights: Collection[int], excluded: frozenset[str] = frozenset()) -> Executor | None:
        """For the task on batches of these heights, ready to run. None if it is left to the array engine."""
        self.stepped_down = False
        if len(self._choices) + len(self._verdicts) > _KEPT_FINDINGS:
            self._choices, self._verdicts = {}, {}
        while True:
            if (task, excluded) not in self._choices:
                self._choices[task, excluded] = self._preferred(task, heights, excluded)
            if (chosen := self._choices[task, excluded]) is None:
                return None
            try:
                if self._passes(task, chosen, heights):
                    return self._ready(task, chosen, heights)
            except NoAlgorithmError as error:  # for these heights; others may have one
                self._report(f"{chosen.plan} plan", str(error))
            self.executors.pop((task.work, chosen), None)
            if chosen.settings:  # with its own, the plan may still be right
                self._choices[task, excluded] = PlanChoice(chosen.plan)
            else:
                self.stepped_down, excluded = True, excluded | {chosen.plan}

    def made(self, work: Work, chosen: PlanChoice) -> Executor:
        """Unchecked. The last few are kept."""
        executor = self.executors.pop((work, chosen), None)
        if executor is None:
            if len(self.executors) == _KEPT_EXECUTORS:
                del self.executors[next(iter(self.executors))]
            executor = Executor(self._state, work, chosen)
        self.executors[work, chosen] = executor
        return executor

    def can_scan(self) -> bool:
        """Whether the kernel that checks inputs works."""
        state = self._state
        return self._checked(
            "input check", ("scan", state.architecture.dtype.name), lambda: self_check.scan_fault(state)
        )

    def _ready(self, task: Task, chosen: PlanChoice, heights: Collection[int]) -> Executor:
        """Every height's matmuls are looked up now, so that none is refused in the middle of a call."""
        executor = self.made(task.work, chosen)
        update = Update(task.rule, task.clip, None) if task.rule and not task.stores else None
        for rows in heights if self._calls_library(task, chosen) else ():
            executor.program(ProgramSpec((rows,), update=update))
        return executor

    def _calls_library(self, task: Task, chosen: PlanChoice) -> bool:
        return choice.calls_library(chosen.plan, self._state.architecture, task.work, self._state.gpu.limits)

    def _preferred(self, task: Task, heights: Collection[int], excluded: frozenset[str]) -> PlanChoice | None:
        state = self._state
        if self.doubted and self.doubted not in excluded:
            return PlanChoice(self.doubted)
        if not (default := choice.choose(state.architecture, task.work, state.gpu.limits, excluded)):
            return None
        if not (self._autotune and tuning.is_worthwhile(task)):
            return PlanChoice(default)
        others = choice.eligible(state.architecture, task.work, state.gpu.limits)
        return self._fastest(task, heights, [default, *(plan for plan in others if plan not in {default, *excluded})])

    def _fastest(self, task: Task, heights: Collection[int], plans: list[str]) -> PlanChoice:
        """One race serves all batches up to the same power of two. Only plans that pass their check enter it."""
        state, ledger = self._state, self._state.gpu.ledger
        similar = task._replace(work=task.work._replace(capacity=power_of_two(task.work.capacity))).without_rates()
        key = "fastest", state.architecture, similar, tuple(sorted(plans)), state.gpu.library_version
        match ledger.get(key):
            case [str(plan), dict(settings)] if plan in plans and all(type(n) is int for n in settings.values()):
                return PlanChoice(plan, tuple(settings.items()))
        passed = []
        for plan in plans:
            with suppress(NoAlgorithmError):
                passed += [plan] * self._passes(task, PlanChoice(plan), heights)
            self.executors.pop((task.work, PlanChoice(plan)), None)
        if plans[0] not in passed:
            return PlanChoice(plans[0])  # which `executor` steps down from
        with trial.borrowed(state):
            try:
                winner = tuning.fastest(state, task, passed)
            except RuntimeError as error:
                self._raise_if_crashed("timing of its kernels", error, key, [plans[0], {}])
                raise
        ledger.put(key, [winner.plan, dict(winner.settings)])
        return winner

    def _passes(self, task: Task, chosen: PlanChoice, heights: Collection[int]) -> bool:
        """For an epoch's short batch, cuBLASLt may have other kernels than it had for another one."""
        state, short = self._state, min(heights, default=0) if task.rule else None
        library = self._calls_library(task, chosen) and (state.gpu.library_version, short)
        key = "check", task.without_rates(), chosen, library
        return self._checked(
            f"{chosen.plan} plan", key, lambda: self_check.fault(self.made(task.work, chosen), task, heights)
        )

    def _checked(self, name: str, key: Key, fault: Callable[[], str | None]) -> bool:
        if key not in self._verdicts:
            self._verdicts[key] = self._verdict(name, key, fault)
        if self._verdicts[key] != _PASSED:
            self._report(name, self._verdicts[key])
        return self._verdicts[key] == _PASSED

    def _verdict(self, name: str, key: Key, fault: Callable[[], str | None]) -> str:
        """The ledger keeps a pass, and a crash, which no process survives. Any other failure is tried again."""
        state, ledger, of_a_plan = self._state, self._state.gpu.ledger, key[0] == "check"
        key = (state.architecture, *key) if of_a_plan else key
        if isinstance(verdict := ledger.get(key), str) and not self.doubted:
            return verdict
        with trial.borrowed(state) if of_a_plan else nullcontext():
            try:
                verdict = fault() or _PASSED
            except (MemoryError, NoAlgorithmError, FallbackWarning):
                raise
            except Exception as error:  # a library that is missing, a kernel that does not compile or does not run
                verdict = f"{type(error).__name__}: {error}"
                self._raise_if_crashed(name, error, key, f"it crashed the GPU in an earlier run ({verdict})")
        if verdict == _PASSED or self.doubted:
            ledger.put(key, verdict if verdict == _PASSED else None)
        return verdict

    def _raise_if_crashed(self, name: str, error: Exception, key: Key, for_later_runs: object) -> None:
        gpu = self._state.gpu
        try:
            self._state.catch_up()
        except RuntimeError:
            self._state.crashed = True
            gpu.ledger.put(key, for_later_runs)
            raise DeviceError(
                f"gpubp's {name} crashed the {gpu.name} ({error}), and CUDA cannot recover in this process. The "
                "network can still be saved, or moved to the CPU. Run the program again: it will then do without that"
            ) from error

    def _report(self, name: str, fault: str) -> None:
        if name not in self.faults:
            message = f"gpubp's {name} failed its check on the {self._state.gpu.name}, so a slower way runs: {fault}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            self.faults[name] = fault  # only now, so that a warning that is made an error stays one
