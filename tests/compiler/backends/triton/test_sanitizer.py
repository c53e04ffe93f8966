"""The sanitizer finds each kind of fault, in kernels that the interpreter alone would pass."""

import pytest
import torch

from tests.compiler.backends.triton.conftest import compare
from tests.loops.cases import leaf
from torchnerv.compiler.backends.triton.code import Code
from torchnerv.compiler.backends.triton.memory import Memory
from torchnerv.compiler.backends.triton.render import Source

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.mark.parametrize(
    ("lines", "programs", "message"),
    [
        (["tl.load(x + i + 1)"], 1, "out of bounds"),
        (["tl.store(x + i - 1, 0.0)"], 1, "out of bounds"),
        (["tl.load((x.to(tl.pointer_type(tl.int8)) + 1).to(x.dtype))"], 1, "misaligned"),
        (["tl.store(x + i, 1.0)", "tl.load(x + 3 - i)"], 1, "barrier is missing"),
        (["tl.store(x + i, tl.program_id(0) + 1.0)"], 2, "two programs race"),
    ],
)
def test_a_kernel_by_hand(device, lines, programs, message):
    code = Code("own", Source(["i = tl.arange(0, 4)", *lines], 1, 1, 0, 1), {"x": torch.float32})
    with pytest.raises(Exception, match=message):
        code.launch([programs], {"x": torch.zeros(9)[2:6]})


@pytest.mark.usefixtures("new_kernels")
def test_a_generated_kernel_without_its_barriers(device, monkeypatch):
    monkeypatch.setattr(Memory, "barrier", lambda *_, **__: None)
    with pytest.raises(Exception, match="barrier is missing"):
        compare(lambda h, x: ((h + x).flip(1), h), leaf(2, 5), leaf(4, 2, 5))
