from tests.compiler.passes.loops import H, X, loop_of
from torchnerv.compiler.ir.schedule import accesses
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.nests import fuse
from torchnerv.compiler.passes.stores import lower_to_stores


def nests(*values):
    return fuse(lower_to_stores(loop_of(*values)).items)


def test_a_value_stays_in_registers_within_a_nest():
    curve = apply("tanh", H + X)
    (nest,) = nests(curve, curve * 2)
    assert {access.array for access in accesses(nest.stores)} == {H, X}


def test_a_read_of_other_elements_waits_for_the_nest():
    curve = apply("tanh", H + X)
    assert len(nests(curve + curve.flip(1))) == 2
    assert [nest.reduced for nest in nests(H / H.sum([1]))] == [1, 0]


def test_loops_are_merged_and_reducing_ones_go_inside():
    square = X.reshape((1, 2, 2))
    assert [nest.sizes for nest in nests(H, square * 2)] == [(4,), (4,)]
    nest = nests(H, square.sum([1]))[0]
    assert (nest.reduced, accesses(nest.stores)[0].strides) == (1, (1, 2))
