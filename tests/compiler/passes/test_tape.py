import pytest

from tests.compiler.passes.loops import GAIN, SQUARE, H, X, loop_of, times
from tests.loops.cases import compare, leaf, vectors_across_rows
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.differentiate import differentiate
from torchnerv.compiler.passes.tape import choose_tape, with_tape, without_repeats


def taped(after, wanted):
    loop = loop_of(after)
    return choose_tape(loop, differentiate(loop, wanted, {H}))


def test_what_is_costly_is_kept_and_what_is_cheap_is_repeated():
    curve = apply("tanh", H + X)
    assert taped(curve, {X}) == [curve]
    assert taped((1 - curve) * GAIN, {X, GAIN}) == [curve]


def test_a_linear_loop_keeps_nothing():
    assert taped(H * GAIN + X, {X}) == []


def test_what_is_far_larger_than_its_sources_is_repeated():
    pairs = apply("exp", H.reshape((1, 4, 1)) * H.reshape((1, 1, 4)))
    assert taped(pairs.sum([1]).reshape((1, 4)), {H}) == [H]


def test_the_backward_pass_reads_no_carry():
    loop = loop_of(H * X)
    backward = differentiate(loop, {X}, {H})
    forward, backward = with_tape(loop, backward, choose_tape(loop, backward))
    assert [(target.op, value) for target, value in forward.results.items()] == [("tape", H)]
    assert H not in backward.values()


def test_a_carry_is_kept_once_if_its_next_value_is_read_too():
    loop = loop_of(h := apply("tanh", times(H, SQUARE) + X))
    backward = differentiate(loop, {SQUARE}, {H})
    assert {*choose_tape(loop, backward)} == {H, h}
    assert without_repeats(loop, backward, choose_tape(loop, backward)) == ([H], [H])


@pytest.mark.parametrize("options", [{}, {"lengths": [5, 0, 2], "reverse": True}])
def test_carries_that_are_handed_back_along_a_delay_line(options):
    weight = leaf(4, 4)

    def step(carry, x):
        h = (carry[0] @ weight + carry[1] * x).tanh()
        return (h, carry[0]), (h * carry[1]).sigmoid()

    with vectors_across_rows(False):
        compare(step, (leaf(3, 4), leaf(3, 4)), leaf(5, 3, 4), [weight], **options)
