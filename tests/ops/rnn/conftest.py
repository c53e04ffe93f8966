"""Each fast backend on each device where it can be tested."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from tests.rnn_case import KINDS, check_against_reference
from torchnerv.ops.rnn.cudnn import flat, support

BUILTINS = "gru", "lstm", "rnn_tanh", "rnn_relu"


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    kind: str = "GRU"

    def __str__(self):
        return f"{self.backend} on {self.device}" + f", {self.kind}" * (self.kind != "GRU")

    @property
    def simulated(self):
        return self.device == "cpu" and self.backend in ("triton", "cudnn")

    def served(self, case):
        return replace(
            case, reset_after=case.reset_after or self.backend == "cudnn", kind=self.kind
        )

    def build(self, case, dtype=torch.float64):
        if self.backend == "cudnn" and (why := support.objection(torch.device(self.device), dtype)):
            pytest.skip(why)
        return self.served(case).build(self.backend, dtype, self.device)

    def check(self, case, dtype=torch.float64):
        check_against_reference(*self.build(case, dtype))


def on(device, *backends, kind="GRU"):
    marks = [pytest.mark.gpu] * (device == "cuda")
    return [
        pytest.param(t := Target(name, device, kind), marks=marks, id=str(t)) for name in backends
    ]


@pytest.fixture
def plans_for_tf32(monkeypatch):
    """Triton's interpreter runs the kernels for TF32, but computes them in full float32."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    monkeypatch.setattr("torchnerv.compiler.backends.triton.functions.to_tf32", lambda x: x)


def _matrices_then_biases(tensors):
    offsets, size = {}, 0
    for i in sorted(range(len(tensors)), key=lambda i: tensors[i].dim() == 1):
        offsets[i], size = size, size + tensors[i].numel()
    return [offsets[i] for i in range(len(tensors))], size


@pytest.fixture
def cudnn_on_the_cpu(monkeypatch):
    """Runs our side of the cuDNN backend on torch's CPU layers, which take the same arguments.

    It lays the weights out as cuDNN might, and fails where torch would copy them and warn.
    """

    def flatten_weight(tensors, *_):
        offsets, size = _matrices_then_biases(tensors)
        buffer = tensors[0].new_zeros(size)
        for tensor, offset in zip(tensors, offsets, strict=True):
            tensor.set_(buffer[offset : offset + tensor.numel()].view_as(tensor))
        return buffer

    def checked(function, *arguments):
        tensors = [argument for argument in arguments if isinstance(argument, list)][-1]
        start, itemsize = tensors[0].untyped_storage().data_ptr(), tensors[0].itemsize
        found = [(tensor.data_ptr() - start) // itemsize for tensor in tensors]
        assert found == _matrices_then_biases(tensors)[0]
        assert all(tensor.is_contiguous() for tensor in tensors)
        assert arguments[0].numel() > 0
        return function(*arguments)

    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    monkeypatch.setattr(support, "_dtypes", lambda device: floats)
    monkeypatch.setattr(flat, "_ask", flat._ask.__wrapped__)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", flatten_weight)
    torch.overrides.get_overridable_functions()  # which Dynamo needs, and reads only once
    for name in BUILTINS:
        monkeypatch.setattr(torch, name, partial(checked, getattr(torch, name)))


ON_GPUS = "stepped", "cudnn", "triton"
GRUS = on("cpu", "cpu", *ON_GPUS) + on("cuda", *ON_GPUS)
OTHERS = [
    *on("cpu", "cpu", "cudnn", kind="LSTM"),
    *on("cpu", "cpu", "stepped", "cudnn", "triton", kind="projected LSTM"),
    *on("cpu", "cpu", "cudnn", kind="tanh RNN"),
    *(t for kind in KINDS[1:] for t in on("cuda", "stepped", "cudnn", "triton", kind=kind)),
]
GRUS_ALONE = pytest.mark.parametrize("target", GRUS, indirect=True)


@pytest.fixture(params=GRUS + OTHERS)
def target(request):
    if (request.param.backend, request.param.device) == ("cudnn", "cpu"):
        request.getfixturevalue("cudnn_on_the_cpu")
    if request.param.backend == "triton":
        interpreting = pytest.importorskip("triton").knobs.runtime.interpret
        if interpreting != request.param.simulated:
            pytest.skip(f"TRITON_INTERPRET is {int(interpreting)}")
    return request.param
