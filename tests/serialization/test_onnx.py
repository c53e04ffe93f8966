"""`export_onnx`, in ONNX Runtime and at other sizes than the example's."""

import dataclasses
import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.helpers import ROOT, python
from tests.nn.test_binary import residual_net
from torchnerv.errors import UserError
from torchnerv.nn import GRU, Concat, GRUCell, Linear, Network, binarize_model, pack_binary
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization import export_onnx
from torchnerv.utils.trees import tensors_of


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metadata(file="m.onnx"):
    stored = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in stored.items()}


def streamed(chunks, batch_size=None, file="m.onnx"):
    session, fills = onnxruntime.InferenceSession(file), metadata(file).get("initial_state")
    state = {
        given.name: np.full(
            [batch_size if n == "batch" else n for n in given.shape], fills[given.name], np.float32
        )
        for given in session.get_inputs()[1:]
    }
    for chunk in chunks:
        outputs, *after = session.run(None, {"inputs": chunk.numpy()} | state)
        state = dict(zip(state, after, strict=True))
        yield torch.from_numpy(outputs)


@pytest.mark.parametrize("prepare", [pack_binary, nn.Module.double])
def test_a_binary_residual_net_is_small_and_holds_no_paths(prepare, tmp_path):
    model, x = binarize_model(residual_net(64), verbose=False), torch.randn(5, 1, 6, 6)
    expected, size, given = model.eval()(x), stored_bytes(model), prepare(model.train())
    training, example = given.training, x[:1].to(given[0].weight)
    assert export_onnx(given, example, "new/m.onnx") == {"inputs": ["batch", 1, 6, 6]}
    assert (given.training, given[0].weight.dtype) == (training, example.dtype)
    contents = (tmp_path / "new" / "m.onnx").read_bytes()
    assert len(contents) < size / 10
    assert not [text for text in (str(ROOT), "site-packages", ".py") if text.encode() in contents]
    torch.testing.assert_close(next(streamed([x], file="new/m.onnx")), expected)


@dataclasses.dataclass
class Carried:
    hidden: torch.Tensor
    total: torch.Tensor


class Learnt(nn.Module):
    """Batch first, with a learnt first state in a class of its own."""

    def __init__(self):
        super().__init__()
        self.gru, self.first = GRU(3, 4, batch_first=True), nn.Parameter(torch.randn(1, 1, 4))

    def start(self, batch_size):
        return Carried(self.first.repeat(1, batch_size, 1), torch.ones(batch_size, 3))

    def forward(self, x, state, resets):
        state = state or self.start(x.shape[0])
        y, hidden = self.gru(x, state.hidden, resets=resets)
        return y, Carried(hidden, state.total + x.sum(1))


def test_the_first_state_and_the_batch_axis_are_found():
    model, x = Learnt(), torch.randn(4, 9, 3)
    shapes = {"inputs": ["batch", "time", 3], "state_0": [1, "batch", 4], "state_1": ["batch", 3]}
    assert export_onnx(model, x[:1, :1], "m.onnx") == shapes
    found = torch.cat([*streamed(x.split([1, 8], 1), 4)], 1)
    torch.testing.assert_close(found, model(x, None, None)[0])


def test_a_fixed_batch_has_the_first_state_for_a_batch_of_one():
    model, x = Learnt(), torch.randn(4, 9, 3)
    model.initial_state = model.start
    shapes = {"inputs": [4, "time", 3], "state_0": [1, 4, 4], "state_1": [4, 3]}
    assert export_onnx(model, x[:1, :1], "m.onnx", batch_size=4) == shapes
    fills = {"state_0": model.first.tolist(), "state_1": 1}
    assert metadata() == {"batch_size": 4, "initial_state": fills}
    found = torch.cat([*streamed(x.split([1, 8], 1))], 1)
    torch.testing.assert_close(found, model(x, None, None)[0])


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(5, 2)

    def forward(self, x, state, resets):
        state, outputs = x.new_zeros(x.shape[1], 2) if state is None else state, []
        for step, reset in zip(x, resets, strict=True):
            state = self.cell(torch.cat([step, state * ~reset[:, None]], 1)).tanh()
            outputs.append(state)
        return torch.stack(outputs), state


class FromOnes(Looping):
    def forward(self, x, state, resets):
        return super().forward(x, torch.ones(x.shape[1], 2) if state is None else state, resets)


def test_a_first_state_that_cannot_be_found_is_asked_for():
    model, x = FromOnes(), torch.randn(1, 4, 3)
    with pytest.raises(UserError, match=r"give FromOnes a method initial_state\(batch_size\)"):
        export_onnx(model, x, "m.onnx")
    model.initial_state = lambda batch_size: torch.ones(batch_size, 2)
    export_onnx(model, x, "m.onnx", chunk_size=1)
    assert metadata() == {"initial_state": {"state": 1}, "chunk_size": 1}


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        layers = {"join": Concat(), "h": nn.Linear(5, 2)}
        self.net = Network({"x": 3}, layers, {"join": ["x", "h@-1"], "h": "join"}, "h", fill=0.5)

    def forward(self, x, state=None, resets=None):
        outputs, state = self.net(x, state, resets=resets)
        return outputs["h"], state


def test_a_cycle_leaves_time_free():
    model, x = Wrapped(), torch.randn(6, 4, 3)
    assert export_onnx(model, x[:2], "m.onnx")["inputs"] == ["time", "batch", 3]
    torch.testing.assert_close(torch.cat([*streamed(x.split([1, 5]), 4)]), model(x)[0])


def test_a_size_that_was_fixed_before_is_free_again():
    model, x = Wrapped(), torch.randn(2, 3, 3)
    assert export_onnx(model, x, "m.onnx", batch_size=3)["inputs"] == ["time", 3, 3]
    assert export_onnx(model, x, "m.onnx")["inputs"] == ["time", "batch", 3]


def test_a_loop_over_time_fixes_that_axis():
    model, x = Looping(), torch.randn(6, 4, 3)
    with pytest.warns(UserWarning, match="exactly 2 steps"):
        assert export_onnx(model, x[:2], "m.onnx")["inputs"] == [2, "batch", 3]
    assert metadata()["chunk_size"] == 2
    expected = model(x, None, torch.zeros(6, 4, dtype=torch.bool))[0]
    torch.testing.assert_close(torch.cat([*streamed(x.split(2), 4)]), expected)


class Two(nn.Module):
    def forward(self, ids, weights):
        return ids * weights[:, None], weights > 0


def test_several_inputs_and_outputs():
    example = torch.randint(9, (4, 6), dtype=torch.int32), torch.randn(4)
    shapes = export_onnx(Two(), example, "m.onnx", metadata={"note": [1]})
    assert shapes == {"inputs_0": ["batch", "time"], "inputs_1": ["batch"]}
    assert metadata() == {"note": [1]}
    ids, weights = example[0][:2, :5], example[1][:2]
    feed = {"inputs_0": ids.numpy(), "inputs_1": weights.numpy()}
    found = onnxruntime.InferenceSession("m.onnx").run(["outputs_0", "outputs_1"], feed)
    torch.testing.assert_close([*map(torch.from_numpy, found)], tensors_of(Two()(ids, weights)))


class Echo(nn.Module):
    """Its output is also a part of its state, and another part is an input."""

    def forward(self, x, state=None):
        total = x + (0 if state is None else state[0] + state[1])
        return total, (total, x)


def test_a_tensor_with_two_roles_has_both_names():
    export_onnx(Echo(), x := torch.randn(4, 3), "m.onnx", axes={0: "batch"})
    feed = dict.fromkeys(["inputs", "state_0", "state_1"], x.numpy())
    names = ["outputs", "next_state_0", "next_state_1"]
    found = onnxruntime.InferenceSession("m.onnx").run(names, feed)
    torch.testing.assert_close([*map(torch.from_numpy, found)], [3 * x, 3 * x, x])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 1), {}, r"cannot take inputs of torch.float32 \[4, 3\]"),
        (nn.Linear(3, 1), {"axes": {2: "batch"}}, "axes names some of 2 axes"),
        (nn.Linear(3, 1), {"chunk_size": 2}, "has none"),
        (nn.Linear(3, 1), {"batch_size": 0}, "batch_size must be a whole number"),
        (nn.Linear(3, 1), {"batch_size": 2, "axes": {}}, "batch_size fixes the batch axis"),
        (Function(lambda x: x.view(4, 3)), {"batch_size": 2}, r"cannot take .* \[2, 3\]"),
        (Function(lambda x: x + torch.onnx.is_in_onnx_export()), {"batch_size": 1}, "off by 1 "),
        (Function(lambda x: x if x.sum() > 0 else -x), {}, "cannot be exported"),
        (Function(lambda x: torch.stack([*x])), {}, "only one size of its batch axis"),
        (Function(lambda x: x + torch.onnx.is_in_onnx_export()), {}, "outputs is off by 1 "),
    ],
)
def test_a_refusal_is_one_line_and_keeps_the_old_file(model, options, message, tmp_path, capfd):
    (file := tmp_path / "m.onnx").write_text("old")
    with pytest.raises(UserError, match=message) as refusal:
        export_onnx(model, torch.randn(4, 3), file, **options)
    assert (file.read_text(), [*tmp_path.iterdir()]) == ("old", [file])
    assert ("\n" in str(refusal.value), *capfd.readouterr()) == (False, "", "")


def test_the_package_loads_nothing_heavy():
    code = "import sys, torchnerv.serialization; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "False\n"


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, GRUCell])
def test_a_bare_cell_is_refused_with_the_cause(kind):
    with pytest.raises(UserError, match=f"{kind.__name__} returns only its state"):
        export_onnx(kind(3, 4), torch.randn(2, 3), "m.onnx")


def test_a_model_that_reads_a_binary_layers_weight_is_refused():
    class Reading(nn.ModuleList):
        def forward(self, x):
            return sum(x @ layer.weight for layer in self)

    with pytest.raises(UserError, match=r"packed copy cannot take .* no attribute 'weight'"):
        export_onnx(Reading([Linear(4, 4, binary=True)]), torch.randn(2, 4), "m.onnx")
    encoder = nn.TransformerEncoderLayer(4, 2, 4)
    encoder.self_attn.out_proj = Linear(4, 4, binary_input=True)
    with pytest.raises(UserError, match="reads its weight"):
        export_onnx(encoder, torch.randn(3, 2, 4), "m.onnx")


def test_a_model_that_returns_only_its_state_is_refused_with_the_cause():
    class Summing(nn.Module):
        def forward(self, x, state=None):
            return x if state is None else x + state

    with pytest.raises(UserError, match=r"must return \(outputs, state\)"):
        export_onnx(Summing(), torch.randn(2, 3), "m.onnx")
