import pytest
import torch

from tests.compiler.passes.loops import GAIN, H, W, X, elman, loop_of, named, ops
from torchnerv.compiler.ir.interpreter import evaluate
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.values import apply, concat, custom
from torchnerv.compiler.passes.differentiate import (
    differentiate,
    ever_active,
    without_gradient_rules,
)

G = named("carry_grad")
BINARY = {"add", "sub", "mul", "div", "maximum", "minimum", "power", "fmod"}
SMOOTH = [
    name for name, own in PRIMITIVES.items() if own.derivative and name not in ("where", "cast")
]
STEPS = {name: apply(name, *(H, X)[: 1 + (name in BINARY)]) for name in SMOOTH} | {
    "slices": concat([H.slice(1, 1, 4) * X.slice(1, 0, 3), H.slice(1, 2, 3)], 1).flip(1),
    "reductions": H.max([1]) * (H * X).sum([1]) + X,
    "moves": (H.reshape((1, 2, 2)).transpose((0, 2, 1)) * X.reshape((1, 2, 2))).reshape((1, 4)),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_rule_against_autograd(name):
    known = {leaf: (torch.rand(3, 1, 4).double() + 0.1).requires_grad_() for leaf in (H, X, G)}
    backward = differentiate(loop_of(STEPS[name]), {H, X}, {H})
    evaluate([STEPS[name], *backward.roots], known, 3)
    expected = torch.autograd.grad(
        known[STEPS[name]], [known[H], known[X]], known[G], allow_unused=True
    )
    for value, gradient in zip(backward.roots, (g for g in expected if g is not None), strict=True):
        torch.testing.assert_close(known[value].expand(3, 1, 4), gradient)


def test_only_what_is_wanted_and_reached_is_derived():
    loop = elman()
    assert not differentiate(loop, {X}, {H}).outers
    backward = differentiate(loop, {W, GAIN}, {H})
    assert [target.name for target in backward.results] == ["weight_grad1"]
    assert [outer.target.name for outer in backward.outers] == ["weight_grad0"]
    assert "cotangent" not in {value.op for value in backward.values()}
    assert differentiate(loop, {W}, set()) == Loop({}, {})


def test_activity_goes_round_the_carries_and_stops_at_a_detach():
    other = named("carry", 1)
    assert other in ever_active(Loop({H: X + 1, other: H}, {}), {X})
    assert other not in ever_active(Loop({H: X + 1, other: H.detach()}, {}), {X})


def test_a_custom_rule_replaces_the_derivative():
    loop = loop_of(custom(apply("floor", H), [H], lambda g, y: [g * y]))
    assert without_gradient_rules(differentiate(loop, {H}, {H})).carries == {
        G: G * apply("floor", H)
    }
    assert ops(without_gradient_rules(loop).values()) == ["floor"]
