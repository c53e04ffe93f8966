"""Every experiment's export to C, compiled and run beside the run's model."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

import torchnerv
from tests.cli.commands.test_export_onnx import ALEXNET
from tests.cli.tiny import TINY, TINY_GO, TINY_IMAGES, TINY_LSTM, TINY_SPEECH, TRUSTED
from tests.compiler.backends.c.running import WARNINGS, as_in_c, require
from tests.go.records import write_games
from tests.images import write_classes
from tests.speech import write_recordings


class Compiled:
    """The export `m.c`, loaded into this process."""

    def __init__(self):
        require("cc")
        subprocess.run(
            ["cc", *WARNINGS.split(), "-O1", "-shared", "-fPIC", "m.c", "-om.so", "-lm"], check=True
        )
        self.header, self._library = Path("m.h").read_text(), ctypes.CDLL(Path("m.so").absolute())

    def number(self, name):
        return int(re.search(rf"#define M_{name} (\d+)", self.header)[1])

    def strings(self, name):
        array = ctypes.c_char_p * self.number(f"{name.upper()}_COUNT")
        return [own.decode() for own in array.in_dll(self._library, f"m_{name}")]

    def check(self, xs, expected):
        """Run all of `xs` as frames."""
        state = ctypes.create_string_buffer(int(re.search(r"State: (\d+)", self.header)[1]))
        x, y = as_in_c(xs).contiguous(), torch.empty(expected.shape)
        self._library.m_reset(state)
        pointers = (ctypes.c_void_p(own.data_ptr()) for own in (x, y))
        self._library.m_process(
            state, *pointers, ctypes.c_size_t(x.numel() // self.number("X_SIZE"))
        )
        torch.testing.assert_close(
            y, expected, rtol=0, atol=1e-5 * max(1, float(expected.detach().abs().max()))
        )


def exported(cli, keys, *options):
    write_recordings()
    write_classes("images", 4)
    write_games()
    cli("train", *keys, "trainer.max_steps=2")
    cli("export", "checkpoint=run", "output=m.c", *options)
    return torchnerv.load("run"), Compiled()


@pytest.mark.parametrize(
    "keys", [(), ("experiment=char_rnn_tuned",), ("model.cell=lstm",)], ids=str
)
def test_text(cli, keys):
    model, code = exported(cli, (*TINY, *keys))
    assert code.strings("vocabulary") == [*model.vocabulary.characters]
    ids = torch.randint(len(model.vocabulary), (40, 1))
    code.check(ids, model(ids)[0])


@pytest.mark.parametrize("steps", [None, 3])
def test_a_network_with_cycles(cli, steps):
    model, code = exported(cli, (*TINY_LSTM, "+model.fill=0.5"), f"chunk_size={steps or 'null'}")
    assert [*map(code.number, ("SAMPLE_RATE", "LATENCY", "X_SIZE"))] == [8000, 2, 8 * (steps or 1)]
    assert "Sample rate: 8000 Hz" in code.header
    x = torch.randn(30, 1, 8)
    code.check(x, model(x)[0]["logits"])


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ((*TINY_SPEECH, "model.batch_norm=true"), (11, 8)),
        ((*TINY_SPEECH, "experiment=speech_dnn_binary", "model.hidden_sizes=[32,32]"), None),
        ((*TINY_IMAGES, "model.pad=1"), (3, 10, 10)),
        ((*TINY_IMAGES, "experiment=binary_net"), None),
        ((*TINY_IMAGES, "experiment=cifar10"), (3, 32, 32)),
        ((*TINY_IMAGES, *ALEXNET, "model.binary=true"), (3, 72, 72)),
        ((*TINY_GO, "model.binary=true", "model.depth=2"), (19, 19)),
    ],
    ids=["speech_dnn", "speech_dnn_binary", "binary_cnn", "binary_net", "cifar10", "alexnet", "go"],
)
def test_models_without_state(cli, keys, shape):
    model, code = exported(cli, keys)
    stated = re.search(r"x: (\w+) \[frames\]\[1\](\S+),", code.header)
    shape, expected = tuple(map(int, re.findall(r"\d+", stated[2]))), shape
    assert expected in (shape, None)
    if "go" in str(keys):
        x = torch.randint(3, (3, *shape), dtype=torch.uint8)
    else:
        assert code.strings("classes") == model.facts.classes
        x = (
            torch.randn(3, *shape)
            if stated[1] == "float"
            else torch.randint(256, (3, *shape)).byte()
        )
    code.check(x, model(x))


def test_the_header_is_not_replaced_unasked(train, cli, refused):
    train()
    Path("m.h").write_text("mine")
    assert "m.h exists" in refused(cli, "export", "checkpoint=run", "output=m.c")
    assert "only for ONNX" in refused(cli, "export", "checkpoint=run", "output=n.c", "opset=17")
    assert (Path("m.h").read_text(), Path("m.c").exists()) == ("mine", False)
    cli("export", "checkpoint=run", "output=m.c", "overwrite=true")
    assert "m_process" in Path("m.h").read_text()


def test_a_recurrent_model_of_the_users_streams(fit, cli):
    model = fit("Recurrent", "sequences", targets="classes")
    cli("export", *TRUSTED, "output=m.c")
    code = Compiled()
    x = torch.randn(9, 1, code.number("X_SIZE"))
    code.check(x, model(x)[0])


def test_a_model_that_needs_the_whole_sequence_needs_its_length(fit, cli, refused):
    model = fit("Backwards", "sequences", targets="classes")
    assert "chunk_size=N" in refused(cli, "export", *TRUSTED, "output=m.c")
    cli("export", *TRUSTED, "output=m.c", "chunk_size=4")
    code = Compiled()
    x = torch.randn(4, 1, code.number("X_SIZE") // 4)
    code.check(x, model(x))
