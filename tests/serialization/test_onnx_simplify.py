"""An exported graph does no work on weights alone."""

import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import torchnerv.nn
from tests.serialization.graphs import operators, results, work_on_constants
from tests.serialization.test_onnx import Function
from torchnerv.errors import UserError
from torchnerv.serialization import export_onnx
from torchnerv.serialization import onnx as exporter
from torchnerv.serialization.onnx_simplify import simplify
from torchnerv.utils.trees import mapped, tensors_of


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.onnx"


def assert_agrees_from_any_state(file, model, x):
    state = mapped(torch.randn_like, torch.Tensor, model(x)[1])
    torch.testing.assert_close(results(file, x, *tensors_of(state)), tensors_of(model(x, state)))


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        (torchnerv.nn, "LSTM", {}),
        (nn, "LSTM", {"batch_size": 1, "chunk_size": 1, "opset": 13}),
        (nn, "GRU", {"batch_size": 3, "opset": 17}),
        (nn, "RNN", {}),
    ],
)
def test_a_bare_layer_is_one_node(library, name, options, file):
    model = getattr(library, name)(40, 64)  # with more weights than onnxscript would fold
    export_onnx(model, torch.randn(5, 2, 40), file, **options)
    assert operators(file) == [name, "Squeeze"]
    graph = onnx.load(file).graph
    assert {*graph.node[0].input[1:4]} < {tensor.name for tensor in graph.initializer}
    assert file.stat().st_size < 1.05 * sum(weight.nbytes for weight in model.parameters())
    x = torch.randn(options.get("chunk_size", 9), options.get("batch_size", 4), 40)
    assert_agrees_from_any_state(file, model, x)
    assert type(model) is getattr(library, name)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(3, 4, 2, bias=False, batch_first=True, bidirectional=True),
        lambda: nn.RNN(3, 4, 2, nonlinearity="relu", bidirectional=True),
        lambda: torchnerv.nn.GRU(3, 4, 2, bias="input", bias_gates="z", reset_after=False),
    ],
    ids=["LSTM", "RNN", "GRU"],
)
def test_a_stack_is_one_node_for_each_layer(build, file):
    export_onnx(model := build(), torch.randn(5, 2, 3), file, opset=13)
    around = {"Concat", "Reshape", "Slice", "Squeeze", "Transpose"}
    assert [name for name in operators(file) if name not in around] == [type(model).__name__] * 2
    assert not work_on_constants(file)
    assert_agrees_from_any_state(file, model, torch.randn(7, 6, 3))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_torchs_lstm_keeps_its_projection(file):
    export_onnx(model := nn.LSTM(3, 4, proj_size=2), torch.randn(5, 2, 3), file, opset=13)
    assert not work_on_constants(file)
    assert_agrees_from_any_state(file, model, torch.randn(7, 6, 3))


def test_an_unbatched_state_is_not_joined_and_split(file):
    export_onnx(model := nn.LSTM(3, 4), torch.randn(5, 3), file, axes={0: "time"})
    assert {*operators(file)} == {"LSTM", "Squeeze", "Unsqueeze"}
    assert_agrees_from_any_state(file, model, torch.randn(7, 3))


@settings(max_examples=60)
@given(st.integers(1, 2), st.integers(-2, 1), st.integers(-3, 2), st.integers(-3, 2), st.data())
def test_cutting_what_was_joined(size, joined_at, added_at, cut_at, data):
    a, b = torch.randn(2, size, size)
    whole = torch.cat([a, b], joined_at).unsqueeze(added_at)
    first = data.draw(st.integers(1, whole.shape[cut_at]))
    sizes = first, whole.shape[cut_at] - first
    model = ir.from_onnx_text(f"""
        <ir_version: 8, opset_import: ["": 18]>
        cuts (float[{size},{size}] a, float[{size},{size}] b) => (float[?,?,?] x, float[?,?,?] y)
        <int64[1] axes = {{{added_at}}}, int64[2] sizes = {{{sizes[0]}, {sizes[1]}}}> {{
            joined = Concat<axis = {joined_at}>(a, b)
            whole = Unsqueeze(joined, axes)
            x, y = Split<axis = {cut_at}>(whole, sizes)
        }}""")
    simplify(model, ())
    found = results(ir.to_proto(model).SerializeToString(), a, b)
    torch.testing.assert_close(found, [*whole.split(sizes, cut_at)])


class OwnForward(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids, self.own = torchnerv.nn.LSTM(50, 4), OwnForward(4, 100)
        self.normed, self.halves = weight_norm(nn.Linear(100, 100)), nn.Linear(100, 200)

    def forward(self, ids):
        first, second = self.halves.weight.chunk(2)
        x = self.normed(self.own(self.ids(ids)[0]))
        return x @ (first.T * second.sigmoid() + self.halves.bias[:100].expand(100, 100))


def test_other_work_on_weights_is_stored(file):
    ids = torch.randint(50, (7, 6))
    export_onnx(model := Mixed(), ids[:5], file, axes={0: "time", 1: "batch"})
    assert not work_on_constants(file)
    torch.testing.assert_close(results(file, ids), [model(ids)])


def test_a_large_fill_is_not_stored_and_a_small_number_is_not_dropped(file):
    model = Function(lambda x: torch.cat([x + 1e-9, x.new_ones(2, 10**5)], 1))
    export_onnx(model, x := torch.zeros(2, 3), file, batch_size=2)
    assert file.stat().st_size < 2000
    assert torch.equal(*results(file, x), model(x))


def test_a_draw_on_weights_is_not_stored(file):
    model = Function(lambda x: x * nn.functional.dropout(model.weight, training=True))
    model.weight = nn.Parameter(torch.ones(50))
    export_onnx(model, torch.ones(2, 50), file, axes={}, check=False)
    assert "Dropout" in operators(file)


def test_stored_results_must_fit_the_file(file, monkeypatch):
    monkeypatch.setattr(exporter, "_MAX_BYTES", 10_000)
    model = Function(lambda x: x @ model.factor.outer(model.factor))
    model.factor = nn.Parameter(torch.randn(100))
    with pytest.raises(UserError, match="has 40,000 bytes"):
        export_onnx(model, torch.randn(2, 100), file)
