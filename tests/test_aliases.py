"""Programs and pickles of earlier releases keep working."""

import importlib
import json
import pkgutil

import pytest
import torch
from lightning import Trainer

from tests.helpers import QUIET, ROOT, python
from torchnerv._aliases import MOVED, current_path

STORED = ROOT / "tests" / "stored" / "version_1"
NAMES = json.loads((STORED / "names.json").read_text())

# The insides of the kernels that the compiler in `ops.scan` has replaced.
OLD_KERNELS = "torchnerv.ops.fused", "torchnerv.ops.gru.cpu", "torchnerv.ops.gru.single_step"
OLD_KERNELS += ("torchnerv.ops.gru.triton.small",)
OLD_OPERATORS = {"gru_layer_backward", "gru_cudnn_backward"}


@pytest.fixture
def pickles():
    return torch.load(STORED / "pickles.pt", weights_only=False)


def test_every_public_name_is_still_there():
    for module, names in NAMES.items():
        if not module.startswith(OLD_KERNELS):
            found = importlib.import_module(module)
            assert not {name for name in names if not hasattr(found, name)} - OLD_OPERATORS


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


def test_the_grus_functions_take_their_first_arguments():
    from torchnerv.ops.gru.call import Call, Weights

    from torchnerv.ops.gru import dispatch, operator, reference

    stock, x, h = torch.nn.GRU(2, 3), torch.randn(4, 1, 2), torch.randn(1, 3)
    weights, expected = Weights(*stock.parameters()), stock(x, h[None])[0]
    arguments = x, h, weights, None, None, False, True
    torch.testing.assert_close(reference.layer(*arguments)[0], expected)
    torch.testing.assert_close(operator.layer(*arguments, "cpu")[0], expected)
    torch.testing.assert_close(dispatch.gru("auto", Call(x, h[None], [weights]))[0], expected)
    projected = reference.project(x[0], weights.w_ih, weights.b_ih)
    torch.testing.assert_close(reference.step(projected, h, *weights[1:4:2], True), expected[0])
