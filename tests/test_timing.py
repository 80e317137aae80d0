"""The stopwatch, on a clock that the test moves."""

import pytest

from gpubp.benchmark import timing
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload, cost_gap


@pytest.fixture
def contestant(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "settle", lambda: None)

    def make(name, seconds, compilation=0.0):
        def run(count):
            now[0] += count * seconds + (0 if any(called == name for called, _ in calls) else compilation)
            calls.append((name, count))

        return run

    make.calls = calls
    return make


def test_compilation_is_apart_and_turns_fill_their_time(contestant):
    result = timing.race({"a": contestant("a", 2**-10, 3.0)}, Effort(turns=4, turn_seconds=0.125))["a"]
    assert result == (2**-10, 2**-10, 2**-10, 3.0, 4)
    assert [count for _, count in contestant.calls] == [1, 1, 128, 128, 128, 128]


def test_contestants_rotate_and_a_slow_one_leaves_early(contestant):
    runs = {"fast": contestant("fast", 0.1), "slow": contestant("slow", 3.0)}
    timing.race(runs, Effort(turns=4, least_turns=2))
    assert [name for name, _ in contestant.calls[2:]] == ["fast", "slow", "slow", "fast", "fast", "fast"]


def test_rivals_that_cannot_be_the_best_leave(contestant):
    seconds = {"ours": 0.5, "best": 0.1, "close": 0.14, "behind": 0.2, "hopeless": 0.4}
    runs = {name: contestant(name, each) for name, each in seconds.items()}
    timings = timing.race(runs, Effort(turns=5, culls=True), rivals=list(runs)[1:])
    assert [t.turns for t in timings.values()] == [5, 5, 5, 2, 1]


def test_turns_end_at_a_deadline(contestant):
    assert timing.race({"a": contestant("a", 0.25)}, Effort(), deadline=0.9)["a"].turns == 3


def test_a_failure_raises_unless_someone_takes_it(contestant):
    runs, failures = {"bad": lambda count: 1 / 0, "good": contestant("good", 1.0)}, {}
    with pytest.raises(ZeroDivisionError):
        timing.race(runs, Effort())
    assert list(timing.race(runs, Effort(), failures.__setitem__)) == ["good"]
    assert list(failures) == ["bad"]


def test_settling_lasts_while_the_process_uses_cpu_time(monkeypatch):
    readings = iter([0.0, 0.012, 0.012, 0.024, 0.024, 0.024])
    monkeypatch.setattr(timing.time, "process_time", readings.__next__)
    monkeypatch.setattr(timing.time, "sleep", lambda seconds: None)
    timing.settle()
    assert list(readings) == []


def test_a_step_has_no_delta_for_the_input():
    assert Workload((784, 100, 10), 200, 1).flop == 2 * 200 * (2 * 784 * 100 + 3 * 100 * 10)


def test_costs_are_compared_in_the_last_common_epoch():
    assert cost_gap([9.0, 3.0], [1.0, 2.0, 3.0]) == 0.5
