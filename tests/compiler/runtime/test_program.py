"""Steps share a program only if a call can name its tensors by that program's leaves."""

import pytest

from tests.loops.cases import compare, leaf, nothing_prepared
from torchnerv.compiler.runtime import program
from torchnerv.loops.fusing import record
from torchnerv.utils.recent import Recent


@pytest.fixture
def programs(monkeypatch):
    """Give the list of the programs that the test makes."""
    made, cls = [], program.Program
    monkeypatch.setattr(program, "Program", lambda *a: made.append(cls(*a)) or made[-1])
    monkeypatch.setattr(program, "_PROGRAMS", Recent(9))
    monkeypatch.setattr(record, "_KNOWN", Recent(9))
    with nothing_prepared():
        yield made


def running_product(h, x):
    return h * x, h


@pytest.mark.parametrize("shapes", [[(), (3,)], [(3,), ()]])
def test_a_scalar_and_a_batch_of_scalars_print_alike_and_each_gets_its_gradients(shapes, programs):
    for shape in shapes:
        compare(running_product, leaf(*shape), leaf(6, *shape))
    assert programs[0].text == programs[1].text


def test_another_batch_shares_the_program(programs):
    for batch in (3, 5):
        compare(running_product, leaf(batch), leaf(6, batch))
    assert len(programs) == 1
