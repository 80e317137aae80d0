from itertools import pairwise

import pytest

import gpubp
from gpubp import LayerNorm, Residual
from gpubp_kernels.lowering import Goal, assign_buffers, lower, tensors


def architecture_of(*arguments):
    return gpubp.Network(*arguments, device="cpu", engine="array")._engine.architecture


def kinds(stages):
    return " ".join(type(stage).__name__ for stage in stages)


def test_the_order_of_a_plain_networks_stages():
    architecture, forward = architecture_of([3, 4, 5, 2]), "DenseForward DenseForward DenseForward OutputAndCost"
    assert kinds(lower(architecture, Goal())) == forward
    backward = "DenseBackward DenseBackward OuterProduct OuterProduct OuterProduct"
    assert kinds(lower(architecture, Goal(backward=True))) == f"{forward} {backward}"
    backward = "OuterProduct DenseBackward OuterProduct DenseBackward OuterProduct"
    assert kinds(lower(architecture, Goal(backward=True), interleaved=True)) == f"{forward} {backward}"


def test_a_slope_is_stored_only_if_it_does_not_follow_from_the_value():
    architecture = architecture_of([3, 4, 4, 4, 2], ["relu", "gelu", "tanh"])
    for dropout, stored in ((), {2}), ((0.5, 0.0, 0.5), {2, 3}):
        stages = lower(architecture, Goal(backward=True, dropout=dropout))
        assert {tensor.layer for stage in stages for tensor in tensors(stage) if tensor.role == "slope"} == stored


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("goal", [Goal(), Goal(backward=True), Goal(backward=True, inputs=True)])
def test_no_buffer_holds_two_living_tensors(goal, interleaved):
    architecture = architecture_of([6, Residual(3), 8, Residual(20), Residual(4), LayerNorm(), 9, 2], "gelu")
    stages = lower(architecture, goal, interleaved)
    uses = {}
    for position, stage in enumerate(stages):
        for tensor in tensors(stage):
            uses.setdefault(tensor, []).append(position)
    first = stages[0].a_in
    buffers = assign_buffers(stages, recycle=True, apart={first})
    assert sorted(tensor for buffer in buffers for tensor in buffer) == sorted(uses)
    assert [first] in buffers
    assert len(buffers) < len(uses) == len(assign_buffers(stages, recycle=False))
    for buffer in buffers:
        assert all(uses[earlier][-1] < uses[later][0] for earlier, later in pairwise(buffer))


def test_a_forward_pass_takes_two_buffers_and_a_third_for_a_skip():
    assert len(assign_buffers(lower(architecture_of([5] * 20), Goal()), recycle=True)) == 2
    assert len(assign_buffers(lower(architecture_of([5, *[Residual(5)] * 20, 5]), Goal()), recycle=True)) == 3


def test_no_buffer_is_widened_while_a_free_one_is_wide_enough():
    stages = lower(architecture_of([3, 100, 200, 90, 2]), Goal(backward=True), interleaved=True)
    apart = {tensor for stage in stages for tensor in tensors(stage) if tensor.layer in (0, 4)}
    buffers = [buffer for buffer in assign_buffers(stages, True, apart) if buffer[0] not in apart]
    assert [max(tensor.width for tensor in buffer) for buffer in buffers] == [100, 200, 200, 90]
