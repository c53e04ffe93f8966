"""The backend's tests run in Triton's interpreter with every access checked, or else on a GPU."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.loops import cases
from torchnerv.compiler.backends.triton.kernel import TritonKernel
from torchnerv.compiler.runtime import program
from torchnerv.loops.fusing import plans, record
from torchnerv.utils.recent import Recent

compare = partial(cases.compare, backend="triton")
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def same_draws(monkeypatch):
    """The CPU's kernels take their random numbers from torch, as Triton's do."""
    monkeypatch.setattr(plans, "with_keyed_noise", lambda lowered: lowered)
    monkeypatch.setattr(record, "_KNOWN", Recent(9))


@pytest.fixture(params=["cpu", ON_A_GPU])
def device(request, same_draws):
    """It is the default device within the test."""
    interpreting = pytest.importorskip("triton").knobs.runtime.interpret
    if interpreting != (request.param == "cpu"):
        pytest.skip(f"TRITON_INTERPRET is {int(interpreting)}")
    if interpreting:
        from tests.compiler.backends.triton.sanitizer import sanitized

    with sanitized() if interpreting else torch.device(request.param):
        yield torch.device(request.param)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def new_kernels(monkeypatch):
    """The test neither finds the kernels of others, nor leaves them any."""
    monkeypatch.setattr(program, "_PROGRAMS", Recent(9))
    monkeypatch.setattr(record, "_KNOWN", Recent(9))


@contextmanager
def strategies_used():
    """Give a list of the strategy of each pass that runs within it."""
    used, call = [], TritonKernel.__call__

    def noted(kernel, *arguments):
        used.append(kernel.stages.strategy)
        call(kernel, *arguments)

    with patch.object(TritonKernel, "__call__", noted):
        yield used
