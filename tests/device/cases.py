"""The GPU's path on a stand-in device. `test_stand_in.py` runs these in a process of their own."""

import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import stand_in
import torch
from lightning import Callback, Trainer
from torch import nn

from tests.cli.tiny import TINY, TINY_GO, TINY_IMAGES, TINY_LSTM, TINY_SPEECH, logged, metrics
from tests.helpers import QUIET
from tests.nn.network.graphs import running_sum
from tests.rnn_case import KINDS, Case, assert_same, reference_results, results
from tests.stored.write import write_data
from torchnerv.cli.main import main
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.errors import UserError
from torchnerv.models import CharRNN
from torchnerv.nn import GRU
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks import Checkpoints, Task
from torchnerv.tasks.counted import counted_loss
from torchnerv.utils.transfer import host_copy, mirrored, unbound

DEVICE = stand_in.DEVICE
ON_DEVICE = QUIET | {"accelerator": stand_in.NAME, "strategy": stand_in.NAME}
BLOCKS = [{"inputs": ids, "targets": ids} for ids in (torch.arange(300) % 5).split(7)]


@contextmanager
def waiting(times):
    stand_in.launches.clear()
    stand_in.waits.clear()
    yield
    assert stand_in.waits.total() == times, stand_in.waits


def test_the_device_refuses_mixing_and_counts_waits():
    x = torch.arange(3.0).to(DEVICE)
    with pytest.raises(RuntimeError, match="on one device"):
        x + torch.ones(3)
    for read in (x.tolist, x.nonzero, x[0].item, lambda: x[x > 0], lambda: x.new_tensor([1])):
        with waiting(1):
            read()
    with waiting(0):
        (x.view(1, 3) + torch.ones(())).t()
    assert +stand_in.launches == {"add": 1}


RECIPES = {
    "char_rnn": TINY,
    "char_rnn with dropout": (*TINY, "model.num_layers=2", "model.dropout=0.2"),
    "char_rnn with resets": (*TINY, "data.shuffle=true", "data.batch_size=40", "data.chunk_size=9"),
    "char_rnn with an LSTM": (*TINY, "model.cell=lstm"),
    "speech_dnn": TINY_SPEECH,
    "speech_lstm": TINY_LSTM,
    "binary_cnn": (*TINY_IMAGES, "model.dot=0.01", "model.flip=true", "optimizer.lr=1e-4"),
    "go": (*TINY_GO, "optimizer.lr=1e-4"),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_validates_and_resumes_as_on_the_cpu(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()

    def train(device, folder, *more):
        keys = ["max_steps=6", "val_check_interval=3", "check_val_every_n_epoch=null"]
        keys += ["log_every_n_steps=1", f"accelerator={device}"]
        keys += [f"strategy={device}"] * (device != "cpu")
        arguments = [*RECIPES[recipe], *(f"trainer.{key}" for key in keys), f"output_dir={folder}"]
        monkeypatch.setattr(sys, "argv", ["torchnerv", "train", *arguments, *more])
        main()

    train("cpu", "host")
    stand_in.launches.clear()
    stop = ["+callbacks.stop._target_=tests.cli.one_process.StopAt", "+callbacks.stop.step=3"]
    train(stand_in.NAME, "device", *stop)
    assert Checkpoint.read("device").contents["global_step"] == 3
    train(stand_in.NAME, "device")
    assert bool(stand_in.launches["cudnn_backward"]) == recipe.startswith("char_rnn")
    for name, count in (("train/loss", 6), ("val/loss", 2)):
        assert len(expected := logged("host", name)) == count
        assert logged("device", name) == pytest.approx(expected, rel=1e-4)
    assert metrics("device") == pytest.approx(metrics("host"), rel=1e-4)


STACK = Case(steps=9, layers=2, bidirectional=True, lengths=True, resets=True)


def forward_and_backward(gru, call):
    output, h_n = gru(**call)
    (output.sum() + h_n.sum()).backward()


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize(
    ("steps", "send", "waits", "explained"),
    [
        (9, lambda mask: mask, 0, "cudnn: .*sequences of their own$"),
        (9, partial(mirrored, device=DEVICE), 0, "cudnn: .*sequences of their own$"),
        (9, lambda mask: mirrored(mask.int(), DEVICE), 0, "cudnn: .*sequences of their own$"),
        (9, lambda mask: mask.to(DEVICE), 1, "cudnn: .*after one wait"),
        (3, lambda mask: mask.to(DEVICE), 0, "stepped: .*only on the device"),
    ],
    ids=["host", "mirrored", "mirrored int32", "device, long", "device, short"],
)
@pytest.mark.parametrize("batch_first", [False, True])
def test_where_the_masks_are(tokens, steps, send, waits, explained, batch_first):
    case = replace(STACK, steps=steps, tokens=tokens, batch_first=batch_first)
    gru, call = case.build()
    expected, gru = reference_results(gru, call), gru.to(DEVICE)
    call = {k: send(v) if k in ("lengths", "resets") else v.to(DEVICE) for k, v in call.items()}
    with waiting(0):
        assert re.match(explained, gru.explain(**call))
    with waiting(waits):
        forward_and_backward(gru, call)
    assert stand_in.launches["cudnn"] == explained.startswith("cudnn")
    assert_same(results(gru, call), expected)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("masks", [False, True])
def test_the_other_layers_take_one_call_of_cudnn(kind, masks):
    layer, call = replace(STACK, kind=kind, lengths=masks, resets=masks).build()
    expected, layer = reference_results(layer, call), layer.to(DEVICE)
    call |= {name: call[name].to(DEVICE) for name in ("input", "hx")}
    with waiting(0):
        forward_and_backward(layer, call)
    assert stand_in.launches["cudnn"] == stand_in.launches["cudnn_backward"] == 1
    assert_same(results(layer, call), expected)


def test_launches_do_not_grow_with_the_steps_or_the_resets():
    found = set()
    for steps, batch in ((9, 4), (80, 30)):
        gru, call = replace(STACK, steps=steps, batch=batch).build(device=DEVICE)
        with waiting(1):
            forward_and_backward(gru, call)
        found.add(stand_in.launches.total())
    assert len(found) == 1


@pytest.mark.parametrize("inference", [False, True])
def test_a_host_copy_follows_views_and_ends_with_a_write(inference):
    with torch.inference_mode(inference):
        mask = torch.rand(4, 6).t() < 0.5
        sent, original = mirrored(mask, DEVICE), mask.clone()
        mask.fill_(True)
        for view in (lambda t: t, lambda t: t.t()[1:], lambda t: t[2, None].expand(3, 4)):
            assert torch.equal(host_copy(view(sent)), view(original))
        for entry, row in zip(unbound(sent), original, strict=True):
            assert torch.equal(host_copy(entry[1:]), row[1:])
        assert host_copy(~sent) is None
        assert host_copy(sent.view(torch.uint8)) is None
        sent[1].fill_(False)
        assert host_copy(sent) is host_copy(sent[3]) is host_copy(entry) is None


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_the_buffers_masks_are_on_the_device_and_known_on_the_host(device):
    options = {"batch_size": 3, "chunk_size": 6, "read_ahead": 2, "warm_up": 2}
    gru, network = GRU(5, 4).to(DEVICE), running_sum(-1, "auto").to(DEVICE)
    with waiting(0):
        batches = list(SequenceBuffer(BLOCKS, device=device, batch_device=DEVICE, **options))
        for batch in batches:
            masks = {name: batch[name] for name in ("lengths", "resets")}
            gru(batch["inputs"], **masks)
            network(batch["inputs"][..., None].float(), **masks)
            assert host_copy(batch["mask"]) is not None
    assert {value.device for batch in batches for value in batch.values()} == {DEVICE}
    torch.testing.assert_close(
        [{name: value.cpu() for name, value in batch.items()} for batch in batches],
        list(SequenceBuffer(BLOCKS, **options)),
    )
    with waiting(0):
        list(
            ShuffleBuffer(BLOCKS, batch_size=8, buffer_size=64, device=device, batch_device=DEVICE)
        )


def test_resets_that_the_user_changes_are_read_again():
    batch = next(iter(SequenceBuffer(BLOCKS, batch_size=3, chunk_size=20, device=DEVICE)))
    batch["resets"][3] = True
    gru, call = GRU(5, 4).to(DEVICE), {"input": batch["inputs"], "resets": batch["resets"]}
    found, gru.backend = results(gru, call), "reference"
    assert_same(found, results(gru, call), torch.float32)


@pytest.mark.parametrize("share", [0, 0.6, 1])
@pytest.mark.parametrize(
    ("loss", "classes", "waits"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), True, 0),
        (nn.CrossEntropyLoss(label_smoothing=0.1), True, 0),
        (nn.CrossEntropyLoss(reduction="sum", ignore_index=1), True, 0),
        (nn.NLLLoss(), True, 0),
        (nn.MSELoss(), False, 0),
        (nn.HuberLoss(delta=0.1), False, 0),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), False, 0),
        (nn.CrossEntropyLoss(), False, 1),
        (nn.MultiMarginLoss(), True, 1),
    ],
    ids=str,
)
def test_a_mask_that_only_the_device_has(loss, classes, waits, share):
    mask, outputs = torch.rand(5, 4) < share, torch.randn(5, 4, 3, requires_grad=True)
    targets = torch.randint(3, (5, 4)) if classes else torch.rand(5, 4, 3)
    expected = loss.cpu()(outputs[mask], targets[mask]) if share else outputs[mask].sum()
    padded = outputs.detach().masked_fill(~mask[..., None], torch.nan).to(DEVICE).requires_grad_()
    given = loss.to(DEVICE), padded, targets.to(DEVICE), mask.to(DEVICE)
    with waiting(waits):
        (found := counted_loss(*given)).backward()
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(padded.grad.cpu(), torch.autograd.grad(expected, outputs)[0])


def test_batches_from_the_host_are_used_without_a_wait():
    waits = []

    class Count(Callback):
        def on_train_batch_start(self, *_):
            stand_in.waits.clear()

        def on_train_batch_end(self, *_):
            waits.append(stand_in.waits.total())

    buffer = SequenceBuffer(BLOCKS, batch_size=3, chunk_size=40)
    trainer = Trainer(max_epochs=1, callbacks=[Count()], limit_val_batches=0, **ON_DEVICE)
    trainer.fit(Task(CharRNN(5, 4)), buffer)
    assert waits[1:] == [0, 0]


@pytest.mark.parametrize(("every_steps", "stops_at"), [(None, 8), (2, 6)])
def test_a_nan_stops_the_run_within_a_logging_interval(tmp_path, every_steps, stops_at):
    batches = [{"inputs": torch.randn(2, 3), "targets": torch.arange(2)} for _ in range(20)]
    batches[4]["inputs"][0, 0] = torch.nan
    options = ON_DEVICE | {"enable_checkpointing": True, "log_every_n_steps": 4}
    trainer = Trainer(callbacks=[Checkpoints(tmp_path, every_steps=every_steps)], **options)
    with pytest.raises(UserError, match=f"not finite at step {stops_at}"):
        trainer.fit(Task(nn.Linear(3, 2)), iter(batches))
    steps = [Checkpoint.read(file).contents["global_step"] for file in tmp_path.iterdir()]
    assert steps == [4] * bool(every_steps)
