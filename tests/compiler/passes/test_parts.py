from tests.compiler.passes.loops import GAIN, SQUARE, H, X, loop_of, times
from torchnerv.compiler.ir.values import concat
from torchnerv.compiler.passes.parts import divide, with_late_reductions
from torchnerv.compiler.passes.schedule import schedule


def parts_of(loop, number=2):
    return divide(schedule(loop), number)


def test_an_element_wise_step_is_divided():
    assert parts_of(loop_of(H * GAIN + X, H)).divided == {("carry", 0)}
    assert parts_of(loop_of(H * GAIN + X), 3) is None


def test_each_part_computes_what_all_need():
    assert parts_of(loop_of(H * X.sum([1]))).number == 2


def test_a_step_that_mixes_its_features_is_not_divided():
    rolled = concat([H.slice(1, 1, 4), H.slice(1, 0, 1)], 1)
    for after in (H / H.sum([1]), times(H, SQUARE), rolled):
        assert parts_of(loop_of(after + X)) is None


def test_a_sum_that_no_carry_needs_is_finished_after_the_loop():
    loop = loop_of(H + X, H.sum([1]))
    assert parts_of(loop) is None
    assert parts_of(with_late_reductions(loop, 2)).number == 2
    assert parts_of(with_late_reductions(loop_of(H + H.sum([1])), 2)) is None
