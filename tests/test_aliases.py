"""Programs and pickles of earlier releases keep working."""

import pkgutil

import pytest
import torch
from lightning import Trainer

from tests.helpers import QUIET, ROOT, python
from torchnerv._aliases import MOVED, current_path

STORED = ROOT / "tests" / "stored" / "version_1"


@pytest.fixture
def pickles():
    return torch.load(STORED / "pickles.pt", weights_only=False)


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_alias_is_the_same_object(old, new):
    assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)


def test_every_form_of_import_in_a_fresh_process():
    python(
        "-c",
        "import sys, torchnerv.nn\n"
        "assert not {'lightning', 'numba', 'hydra', 'sympy'} & sys.modules.keys()\n"
        "assert torchnerv.nn.go_net.GoNet is torchnerv.nn.GoNet\n"
        "from torchnerv.nn import *\n"
        "import torchnerv.nn.char_rnn, torchnerv.exported as exported\n"
        "from torchnerv import specs\n"
        "assert torchnerv.nn.char_rnn.CharRNN is CharRNN and exported.SUFFIX and specs.MODULES\n"
        "assert torchnerv.checkpoint.load is torchnerv.load\n"
        "assert exported.__spec__.name == 'torchnerv.serialization.safetensors'\n"
        "assert not hasattr(torchnerv, 'nothing')",
    )


def test_current_path():
    assert current_path("torchnerv.nn.CharRNN") == "torchnerv.models.CharRNN"
    assert current_path("torchnerv.nn.go_net.GoNet") == "torchnerv.models.go_net.GoNet"
    assert current_path("torchnerv.nn.GRU") == "torchnerv.nn.GRU"


def test_pickled_modules_give_their_outputs(pickles):
    for module, inputs, outputs in pickles["modules"].values():
        torch.testing.assert_close(module(inputs), outputs)


def test_pickled_buffers_go_on(pickles):
    for buffer, state, rest in pickles["buffers"]:
        buffer.load_state_dict(state)
        torch.testing.assert_close(list(buffer), rest)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(3))
def test_pickled_tasks_train(pickles, number, tmp_path):
    tasks, callback = pickles["training"]
    options = QUIET | {"enable_checkpointing": True, "default_root_dir": tmp_path}
    Trainer(max_steps=2, callbacks=[callback], **options).fit(*tasks[number])
    assert torch.load(tmp_path / "checkpoints" / "last.ckpt")["global_step"] == 2


def test_an_exported_gru_runs_and_trains():
    import torchnerv.nn  # noqa: F401 (it registers the operator)

    model, (x, expected) = (
        torch.export.load(STORED / "gru.pt2").module(),
        torch.load(STORED / "gru_call.pt"),
    )
    torch.testing.assert_close(found := model(x), expected)
    found[0].sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
