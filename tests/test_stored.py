"""Pickles and programs that releases have stored open whole, and new pickles stay easy to open."""

import io
import pickle
import pkgutil
import types

import pytest
import torch
from lightning import Trainer

import torchnerv
from tests.helpers import QUIET, ROOT, python
from torchnerv import data, models, nn, tasks
from torchnerv._aliases import MOVED
from torchnerv.ops.rnn.call import Flat
from torchnerv.serialization.checkpoint import KEY

pytestmark = pytest.mark.filterwarnings("ignore")

STORED = ROOT / "tests" / "stored"
RELEASES = "version_1", "release_2"
PROGRAMS = sorted([*STORED.glob("*/*.pt2"), *STORED.glob("*/*.jit")])


@pytest.fixture(params=RELEASES)
def pickles(request):
    return torch.load(STORED / request.param / "pickles.pt", weights_only=False)


def classes_named(value):
    """Pickle a value, and return the copy and the package's classes that the pickle names."""
    found = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("torchnerv"):
                found.add(name)
            return super().find_class(module, name)

    torch.save(value, file := io.BytesIO())
    file.seek(0)
    noting = types.SimpleNamespace(__name__="noting", Unpickler=Unpickler)
    return torch.load(file, weights_only=False, pickle_module=noting), found


def test_modules_give_their_outputs_and_do_so_when_pickled_again(pickles):
    again, _ = classes_named(pickles["modules"])
    for modules in (pickles["modules"], again):
        for name, (module, inputs, outputs) in modules.items():
            with torch.no_grad():
                torch.testing.assert_close({name: module(inputs)}, {name: outputs})


def test_new_pickles_of_modules_name_only_public_classes(pickles):
    public = {*nn.__all__, *models.__all__, *tasks.__all__, *data.__all__}
    public |= {"ImageFacts", "SpeechFacts", "QuantizedGRU", "QuantizedLSTM", "QuantizedGRUCell"}
    own_subclass = pickles["modules"].pop("subclass", None)
    trained = [task for task, _ in pickles["training"][0]]
    assert not classes_named([pickles["modules"], trained])[1] - public
    assert not classes_named(own_subclass)[1] - public - {"_blank"}


def test_buffers_go_on(pickles):
    for buffer, state, rest in pickles["buffers"]:
        buffer.load_state_dict(state)
        torch.testing.assert_close(list(buffer), rest)


@pytest.mark.parametrize("number", range(3))
def test_tasks_train(pickles, number, tmp_path):
    with_data, callback = pickles["training"]
    options = QUIET | {"enable_checkpointing": True, "default_root_dir": tmp_path}
    Trainer(max_steps=2, callbacks=[callback], **options).fit(*with_data[number])
    assert torch.load(tmp_path / "checkpoints" / "last.ckpt")["global_step"] == 2


def test_plain_pickle_finds_moved_classes_in_a_fresh_process():
    code = f"""
import pickle, sys
assert pickle.loads(b"ctorchnerv.nn.char_rnn\\nCharRNN\\n.").__name__ == "CharRNN"
assert not {{"lightning", "hydra", "sympy"}} & sys.modules.keys()
import torch
for release in {RELEASES}:
    torch.load(f"tests/stored/{{release}}/pickles.pt", weights_only=False)
"""
    python("-c", code)


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_a_stored_path_leads_to_its_class(old, new):
    module, name = old.rsplit(".", 1)
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert found is pkgutil.resolve_name(new)
    assert found.__name__ in (name, "Discarded")


@pytest.mark.parametrize("file", PROGRAMS, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_program_gives_its_outputs(file):
    model = torch.jit.load(file) if file.suffix == ".jit" else torch.export.load(file).module()
    x, expected = torch.load(file.with_name(f"{file.stem}_call.pt"))
    torch.testing.assert_close(found := model(x), expected)
    if file.stem in ("gru", "layers", "traced"):
        found[0].sum().backward()
        assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_layer_that_was_pickled_on_a_gpu_keeps_its_buffer(monkeypatch):
    monkeypatch.setattr(gru := nn.GRU(2, 3), "_flat", Flat(torch.ones(4), [(0, (4,))], [False]))
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda self: None)
    copy, names = classes_named(gru)
    assert names == {"GRU"}
    assert copy._flat.buffer.tolist() == [1] * 4


def test_the_backend_triton_tiled_is_refused_but_opens_where_it_is_stored(tmp_path):
    with pytest.raises(ValueError, match=r"must be one of .*'triton'.*got 'triton_tiled'"):
        nn.GRU(2, 3, backend="triton_tiled")

    gru, x = nn.GRU(2, 3), torch.randn(4, 1, 2)
    arguments = x, torch.zeros(1, 3), *gru.parameters(), None, None, None, False, "GRU", False
    in_a_program = torch.ops.torchnerv.rnn_layer(*arguments, "triton_tiled")
    torch.testing.assert_close(in_a_program[0], gru(x)[0])

    gru.backend = "triton_tiled"
    assert pickle.loads(pickle.dumps(gru)).backend == "triton"

    contents = torch.load(STORED / "release_2" / "text.ckpt")
    contents[KEY]["config"]["model"]["backend"] = "triton_tiled"
    torch.save(contents, file := tmp_path / "text.ckpt")
    assert torchnerv.load(file).gru.backend == "triton"
    assert tasks.LanguageModel.load_from_checkpoint(file).model.gru.backend == "triton"
