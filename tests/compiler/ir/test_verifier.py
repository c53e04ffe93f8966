"""Each kind of fault is caught, with the names of the value and of the pass."""

import re
from collections import Counter

import pytest
import torch

from tests.compiler.passes.loops import GAIN, SQUARE, H, W, X, elman, loop_of, named, times
from torchnerv import scan
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.compiler.frontend.lowering.site import elementwise
from torchnerv.compiler.ir import verifier
from torchnerv.compiler.ir.loop import Extent, Loop, Outer, gradient_of
from torchnerv.compiler.ir.schedule import Phase, Place, Segment
from torchnerv.compiler.ir.values import Block, apply, custom, leaf, make
from torchnerv.compiler.ir.verifier import VerificationError, verify, verify_arguments
from torchnerv.compiler.passes import hoist
from torchnerv.compiler.passes.schedule import schedule

F64, ROW = torch.float64, (1, 4)
SINGLE, IDS = named("input", 1, dtype=torch.float32), named("input", 2, dtype=torch.int64)
WIDE, Y = named("input", 3, (1, 8)), leaf("output", 0, H)
WHOLE = Block(range(4), range(4), False)


def raises(message):
    return pytest.raises(VerificationError, match=re.escape(message))


def test_it_is_on_in_the_tests():
    assert verifier.enabled


@pytest.mark.parametrize(
    ("op", "args", "shape", "dtype", "attr", "message"),
    [
        ("add", [H, SINGLE], ROW, F64, None, "mixes torch.float64 and torch.float32"),
        ("add", [H, WIDE], ROW, F64, None, "cannot be made of float64[B,4] and float64[B,8]"),
        ("add", [H], ROW, F64, None, "has 1 arguments, but takes 2"),
        ("tanh", [H], (1, 5), F64, None, "should have the shape [1, 4], not [1, 5]"),
        ("tanh", [IDS], ROW, torch.int64, None, "is not defined on torch.int64"),
        ("bit_not", [H], ROW, F64, None, "is not defined on torch.float64"),
        ("less", [H, X], ROW, F64, None, "should have the dtype torch.bool"),
        ("where", [X, H, X], ROW, F64, None, "has a condition of torch.float64"),
        ("cast", [H], ROW, torch.complex64, None, "has a dtype that no backend has"),
        ("cosh", [H], ROW, F64, None, "is no operation"),
        ("reshape", [H], (1, 5), F64, None, "cannot be made of"),
        ("broadcast", [H], (1, 8), F64, None, "cannot be made of"),
        ("transpose", [H], (4, 1), F64, (1, 1), "cannot be made of"),
        ("slice", [H], (1, 2), F64, (1, 3), "reaches outside float64[B,4]"),
        ("slice", [H], (1, 0), F64, (1, 3), "has no elements"),
        ("slice", [H], (1, 2), F64, (2, 0), "has no axis 2"),
        ("concat", [H, X], (1, 9), F64, 1, "should have the shape [1, 8]"),
        ("concat", [H, SINGLE], (1, 8), F64, 1, "cannot be made of"),
        ("sum", [H], ROW, F64, (1,), "should have the shape [1, 1]"),
        ("gather", [H, X], ROW, F64, 1, "cannot be made of"),
        ("scatter", [WIDE, IDS], ROW, F64, 1, "cannot be made of"),
        ("matmul", [H, X], ROW, F64, WHOLE, "multiplies by a value that is no weight"),
        ("matmul", [WIDE, SQUARE], ROW, F64, WHOLE, "cannot be made of"),
        ("matmul", [H, W], ROW, F64, WHOLE._replace(rows=range(6, 10)), "has a block outside"),
    ],
)
def test_a_value_of_the_wrong_type(op, args, shape, dtype, attr, message):
    with pytest.raises(VerificationError, match=rf"after a pass, `v0: .* = {op}\(.*` ") as caught:
        verify(loop_of(H, make(op, args, shape, dtype, attr)), "a pass")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (loop_of(WIDE), "`carry0: float64[B,4]` has a next value of float64[B,8]"),
        (loop_of(named("carry", 1)), "`carry1: float64[B,4]` is read, but the loop gives it no"),
        (loop_of(named("placeholder")), "is a leaf that no step can read"),
        (loop_of(X, named("input", 0, (2, 2))), "has the name of another leaf"),
        (loop_of(custom(H, [X], lambda g, _: [SINGLE])), "float32[B,4] in its gradient rule"),
        (loop_of(custom(H, [X], lambda g, _: [g + SINGLE])), "in its gradient rule a"),
        (Loop({X: X}, {}), "is carried, but is no carry"),
        (Loop({}, {GAIN: X}), "is no place for a result"),
        (Loop({}, {Y: SINGLE}), "`output0: float64[B,4]` is given a value of float32[B,4]"),
        (Loop({}, {named("tape"): -named("tape")}), "is both read and written"),
        (Loop({}, {}, (Outer(SQUARE, WHOLE, X, X),)), "is no weight's gradient"),
        (Loop({}, {}, (Outer(gradient_of(SQUARE), WHOLE, X, WIDE),)), "cannot take the outer"),
    ],
)
def test_a_loop_that_does_not_fit_together(loop, message):
    with raises(message):
        verify(loop, "a pass")


def with_phase(own, phase, segments):
    return own._replace(phases=own.phases | {phase: segments})


def with_last_store(own, change):
    *others, (nests, products) = own.phases[Phase.LOOP]
    *stores, last = nests[-1].stores
    nest = nests[-1]._replace(stores=[*stores, *change(last)])
    return with_phase(own, Phase.LOOP, [*others, Segment([*nests[:-1], nest], products)])


def retargeted(**fields):
    def change(store):
        return [store._replace(target=store.target._replace(**fields))]

    return lambda own: with_last_store(own, change)


def moved(phase, place):
    """Move the result of a phase's product."""
    return lambda own: own._replace(
        places=own.places | {own.products(phase)[0].result.array: place}
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            retargeted(offset=1),
            "`output0: float64[B,4]` has 4 elements, but is accessed from 1 to 4",
        ),
        (retargeted(strides=(0,)), "is written with the strides [0] by a set"),
        (retargeted(array=GAIN), "is written, but may only be read"),
        (retargeted(array=named("output", 1)), "has no place in memory"),
        (retargeted(array=SINGLE), "is given elements of float64"),
        (lambda own: with_last_store(own, lambda _: []), "of which 0 are written"),
        (lambda own: with_last_store(own, lambda s: [s._replace(how="add")]), "is added to before"),
        (lambda own: with_phase(own, Phase.BEFORE, []), "is read before it is written"),
        (lambda own: with_phase(own, Phase.LOOP, own.phases[Phase.LOOP][::-1]), "is read before"),
        (moved(Phase.BEFORE, Place("step", 64)), "the buffer `step` does not keep it"),
        (moved(Phase.LOOP, Place("local", 0)), "the buffer `local` does not keep it"),
        (moved(Phase.LOOP, Place("chunk", 0)), "overlaps another value in the buffer `chunk`"),
        (lambda own: own._replace(widths=Counter()), "ends beyond a row"),
        (lambda own: own._replace(loop=Loop({}, {gradient_of(GAIN): X})), "is never added to"),
        (lambda own: own._replace(loop=Loop({}, {named("tape"): X})), "is never written"),
    ],
)
def test_a_schedule_that_is_spoilt(spoil, message):
    own = schedule(hoist.split_products(elman()))
    with raises(message):
        verify(spoil(own), "schedule")


def test_a_faulty_pass_is_named_unless_the_verifier_is_off(monkeypatch):
    monkeypatch.setattr(hoist, "narrowed", lambda block, *_: block)
    with raises("after split_products, `v0: float64[B,4] = matmul(input0, weight0[0:8, 0:4])`"):
        hoist.split_products(elman())
    monkeypatch.setattr(verifier, "enabled", False)
    assert times(X, W) in hoist.split_products(elman()).values()


def test_a_faulty_lowering_is_named(monkeypatch):
    wrong = elementwise(lambda x: apply("add", x, x.cast(torch.float32)))
    monkeypatch.setitem(OPERATIONS, "tanh", wrong)
    with pytest.raises(VerificationError, match=r"after lowering, `v1: float64\[B,11\] = add"):
        scan(lambda _, x: (None, x.tanh()), None, torch.ones(5, 2, 11).double(), backend="fused")


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(5, 2, 4),
        torch.zeros(4, 2, 4, dtype=F64),
        torch.zeros(5, 2, 3, dtype=F64),
        torch.zeros(5, 2, 8, dtype=F64)[..., ::2],
    ],
)
def test_a_tensor_that_does_not_fit_its_leaf(tensor):
    extent = Extent(5, 2, None, False)
    verify_arguments({X: torch.zeros(2, 5, 4, dtype=F64).transpose(0, 1)}, extent)
    with raises("on 5 steps of 2 rows, input0: float64[B,4] is given"):
        verify_arguments({X: tensor}, extent)
