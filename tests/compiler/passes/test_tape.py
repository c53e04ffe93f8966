from tests.compiler.passes.loops import GAIN, H, X, loop_of
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.differentiate import differentiate
from torchnerv.compiler.passes.tape import choose_tape, with_tape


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
