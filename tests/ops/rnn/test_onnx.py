import pytest
import torch
from torch import nn

from tests.rnn_case import Case
from torchnerv.nn import GRU, GRUCell, OneHot

onnxruntime = pytest.importorskip("onnxruntime")


def exported(model, call, axes=None):
    program = torch.onnx.export(model.eval(), kwargs=call, dynamic_shapes=axes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(call):
        feed = {i.name: v.numpy() for i, v in zip(session.get_inputs(), call.values(), strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layers": 2, "bidirectional": True, "lengths": True, "reset_after": False},
        {"tokens": True, "bias": "input", "bias_gates": "z", "lengths": True},
        {"tokens": True, "inputs": 30},
        {"kind": "LSTM", "layers": 2, "bidirectional": True, "lengths": True},
        {"kind": "LSTM", "tokens": True, "bias": False},
        {"kind": "projected LSTM", "bidirectional": True, "lengths": True},
        {"kind": "tanh RNN", "bias": "input", "lengths": True},
        {"kind": "relu RNN", "layers": 2, "bidirectional": True},
    ],
)
def test_agrees_at_other_sizes(options):
    gru, traced = Case(**options).build(dtype=torch.float32)
    _, call = Case(steps=3, batch=12, **options).build(dtype=torch.float32)
    call.get("lengths", [0])[0] = 0
    free = torch.export.Dim.DYNAMIC
    axes = {"input": {0: free, 1: free}, "hx": {1: free}, "lengths": {0: free}}
    run = exported(gru, traced, {name: axes[name] for name in call})
    torch.testing.assert_close(run(call), gru(**call))


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.731059), (False, 0.880797)])
def test_where_the_reset_acts(reset_after, expected):
    gru = GRU(1, 1, reset_after=reset_after)
    for parameter in gru.parameters():
        nn.init.zeros_(parameter)
    gru.bias_hh_l0.data[2] = 1
    call = {"input": torch.zeros(1, 1, 1), "hx": torch.ones(1, 1, 1)}
    assert exported(gru, call)(call)[0].item() == pytest.approx(expected, abs=1e-6)


def test_one_hot_and_the_cell():
    model, call = nn.Sequential(OneHot(5), GRUCell(5, 3)), {"input": torch.tensor([4, 0])}
    torch.testing.assert_close(exported(model, call)(call)[0], model(**call))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_resets_at_other_sizes(kind):
    options = {"kind": kind, "resets": True, "lengths": True, "bidirectional": True}
    gru, traced = Case(**options).build(dtype=torch.float32)
    _, call = Case(steps=3, batch=12, **options).build(dtype=torch.float32)
    free = torch.export.Dim.DYNAMIC
    axes = {"input": {0: free, 1: free}, "hx": {1: free}, "lengths": {0: free}}
    run = exported(gru, traced, axes | {"resets": axes["input"]})
    torch.testing.assert_close(run(call), gru(**call))


@pytest.mark.filterwarnings("ignore")
def test_the_tracing_exporter_refuses_our_own_options(tmp_path):
    model = nn.Sequential(GRU(2, 3, reset_after=False))
    with pytest.raises(RuntimeError, match="only with dynamo=True"):
        torch.onnx.export(model, (torch.randn(4, 1, 2),), tmp_path / "m.onnx", dynamo=False)
