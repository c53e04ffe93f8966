"""Every experiment's export, in ONNX Runtime and at other sizes than it was traced at."""

import json
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

import torchnerv
from tests.cli.recipes.test_configs import NARROW_ALEXNET
from tests.cli.tiny import TINY, TINY_GO, TINY_IMAGES, TINY_LSTM, TINY_SPEECH
from tests.go.records import write_games
from tests.helpers import ROOT
from tests.images import write_classes
from tests.speech import write_recordings
from tests.test_docs import run

ALEXNET = ("experiment=alexnet", "data.size=72", "model.crop=67", *NARROW_ALEXNET)


def exported(cli, keys, *options):
    write_recordings()
    write_classes("images", 4)
    write_games()
    cli("train", *keys, "trainer.max_steps=2")
    cli("export", "checkpoint=run", "output=m.onnx", *options)
    onnx.checker.check_model("m.onnx")
    assert str(ROOT).encode() not in Path("m.onnx").read_bytes()
    session = onnxruntime.InferenceSession("m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    return torchnerv.load("run"), session, {k: json.loads(v) for k, v in metadata.items()}


def streamed(session, metadata, chunks):
    state = {
        given.name: torch.full(
            [chunks[0].shape[1] if size == "batch" else size for size in given.shape],
            metadata["initial_state"][given.name],
        ).numpy()
        for given in session.get_inputs()[1:]
    }
    for chunk in chunks:
        outputs, *after = session.run(None, {"inputs": chunk.numpy()} | state)
        state = dict(zip(state, after, strict=True))
        yield torch.from_numpy(outputs)


def assert_agrees(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", [(), ("experiment=char_rnn_tuned", "model.reset_after=false")])
def test_text(cli, keys):
    model, session, metadata = exported(cli, (*TINY, *keys))
    assert "".join(metadata["vocabulary"]) == model.vocabulary.characters
    grus = [node for node in onnx.load("m.onnx").graph.node if node.op_type == "GRU"]
    found = [onnx.helper.get_node_attr_value(node, "linear_before_reset") for node in grus]
    assert found == ([0, 0] if keys else [1])
    ids = torch.randint(len(model.vocabulary), (40, 2))
    assert_agrees(torch.cat([*streamed(session, metadata, ids.split([1, 30, 9]))]), model(ids)[0])


@pytest.mark.parametrize("cell", ["lstm", "rnn"])
def test_text_with_another_cell(cli, cell):
    keys = *TINY, f"model.cell={cell}", "model.num_layers=2"
    model, session, metadata = exported(cli, keys)
    assert [node.op_type for node in onnx.load("m.onnx").graph.node].count(cell.upper()) == 2
    ids = torch.randint(len(model.vocabulary), (40, 2))
    assert_agrees(torch.cat([*streamed(session, metadata, ids.split([1, 30, 9]))]), model(ids)[0])
    cli("export", "checkpoint=run", "output=m.safetensors")
    assert_agrees(torchnerv.load("m.safetensors")(ids), model(ids))
    assert len(cli("sample", "checkpoint=m.safetensors", "length=30").out) >= 30


def test_a_network_with_cycles_takes_any_length(cli):
    model, session, metadata = exported(cli, TINY_LSTM)
    assert session.get_inputs()[0].shape == ["time", "batch", 8]
    x = torch.randn(700, 2, 8)
    found = torch.cat([*streamed(session, metadata, x.split([1, 3, 696]))])
    assert_agrees(found, model(x)[0]["logits"])


def test_a_network_with_a_fixed_length(cli, refused):
    model, session, metadata = exported(cli, (*TINY_LSTM, "+model.fill=0.5"), "chunk_size=2")
    assert (metadata["chunk_size"], metadata["label_delay"]) == (2, 2)
    assert session.get_inputs()[0].shape == [2, "batch", 8]
    x = torch.randn(10, 4, 8)
    assert_agrees(torch.cat([*streamed(session, metadata, x.split(2))]), model(x)[0]["logits"])
    assert "from 1 to 100,000" in refused(
        cli, "export", "checkpoint=run", "output=n.onnx", "chunk_size=0"
    )


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ((*TINY_SPEECH, "model.batch_norm=true"), (11, 8)),
        ((*TINY_IMAGES, "model.pad=1"), (3, 10, 10)),
        ((*TINY_IMAGES, "experiment=cifar10"), (3, 32, 32)),
        ((*TINY_IMAGES, *ALEXNET), (3, 72, 72)),
        ((*TINY_GO, "model.binary=true", "model.depth=2"), (19, 19)),
    ],
    ids=["speech_dnn", "binary_cnn", "cifar10", "alexnet", "go"],
)
def test_models_without_state(cli, keys, shape):
    model, session, metadata = exported(cli, keys)
    assert metadata.get("classes") == getattr(getattr(model, "facts", None), "classes", None)
    for batch in (1, 7):
        x = torch.randint(256, (batch, *shape), dtype=torch.uint8)
        x = x / 20 if shape == (11, 8) else x
        assert_agrees(torch.from_numpy(session.run(None, {"inputs": x.numpy()})[0]), model(x))
    if "model.pad=1" in keys:
        stored = [tensor.raw_data for tensor in onnx.load("m.onnx").graph.initializer]
        assert 128 * 64 * 9 // 8 in map(len, stored)
        assert Path("m.onnx").stat().st_size < model.layers[5].weight.nbytes / 5


def test_the_docs_page(cli):
    cli("train", *TINY)
    cli("export", "checkpoint=run", "output=model.onnx")
    _, names = run("onnx.md")
    model = torchnerv.load("run")
    expected = model(model.vocabulary.encode("the cat"))[0][-1]
    assert_agrees(torch.from_numpy(names["logits"][0, 0]), expected)


def test_a_fixed_batch_and_an_opset(cli, refused):
    model, session, metadata = exported(cli, TINY, "batch_size=2", "opset=13")
    assert [given.shape[1] for given in session.get_inputs()] == [2, 2]
    assert [(used.domain, used.version) for used in onnx.load("m.onnx").opset_import] == [("", 13)]
    ids = torch.randint(len(model.vocabulary), (9, 2))
    assert_agrees(torch.cat([*streamed(session, metadata, ids.split([1, 8]))]), model(ids)[0])
    for keys, message in [
        (("output=n.onnx", "batch_size=0"), "batch_size must be from 1"),
        (("output=n.onnx", "opset=9"), "opset must be"),
        (("output=n.safetensors", "opset=17"), "opset is only for ONNX"),
        (("output=n.safetensors", "batch_size=1"), "batch_size is only for ONNX"),
    ]:
        assert message in refused(cli, "export", "checkpoint=run", *keys)
