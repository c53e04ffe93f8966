"""Lightning's Trainer arguments, callbacks and methods, with our tasks and DataModules."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import torchnerv
from tests.go.records import write_games
from tests.helpers import QUIET
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.data import (
    ImageDataModule,
    ShuffleBuffer,
    ShuffleBufferDataModule,
    SpeechDataModule,
    TextDataModule,
)
from torchnerv.errors import UserError
from torchnerv.go import GoDataModule
from torchnerv.models import CharRNN, ConvNet, GoNet, SpeechDNN
from torchnerv.nn import GRU, Concat, Conv2d, Network, Normalize
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks import (
    Checkpoints,
    FrameClassifier,
    ImageClassifier,
    LanguageModel,
    Progress,
    Task,
    WarmupCosine,
)

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"optimizer": partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.9))}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    (tmp_path / "text").write_text("abcabbc" * 40)


def text(**options):
    data = TextDataModule("text", 4, 10, val_fraction=0.3)
    model = CharRNN(3, 8, num_layers=2, embedding_size=4, dropout=0.1, bias="input")
    return LanguageModel(model, data.vocabulary, **OPTIONS | options), data


def speech(**options):
    data = SpeechDataModule(write_recordings(), context=1, batch_size=64, num_bins=8)
    model = SpeechDNN(8, 3, 3, [6], "tanh", batch_norm=True)
    return FrameClassifier(model, data.facts, **OPTIONS | options), data


def lanes(**options):
    sizes = {"batch_size": 4, "chunk_size": 16, "label_delay": 1}
    data = SpeechDataModule(write_recordings(), context=None, num_bins=8, **sizes)
    layers = {"n": Normalize(8), "g": GRU(8, 4), "c": Concat(), "y": nn.Linear(7, 3)}
    model = Network({"x": 8}, layers, {"n": "x", "g": "n", "c": ["g", "y@-1"], "y": "c"}, "y")
    model.backend = "stepped"
    return FrameClassifier(model, data.facts, **OPTIONS | options), data


def images(**options):
    data = ImageDataModule(write_classes("images"), batch_size=6, val_fraction=0.25)
    layers = [Conv2d(3, 4, 3, batch_norm=True, activation=nn.ReLU()), Conv2d(4, 2, 3)]
    model = ConvNet([3, 10, 10], [*layers, nn.Flatten(), nn.LazyLinear(3)], True, 0.1, flip=True)
    return ImageClassifier(model, data.facts, **OPTIONS | options), data


def go(**options):
    data = GoDataModule(write_games(), batch_size=16, val_fraction=0.2)
    return ImageClassifier(GoNet(2, 2, binary=True), **OPTIONS | options), data


def table(rows=40):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(0))
    return [{"inputs": part, "targets": part.argmax(1)} for part in x.split(4)]


def own(**options):
    data = ShuffleBufferDataModule(table(), table(12), table(20), batch_size=8, buffer_size=32)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 3, bias=False))
    return Task(model, **OPTIONS | options), data


ALL = pytest.mark.parametrize("make", [text, speech, lanes, images, go, own])


def trainer(*own, **options):
    defaults = {"enable_checkpointing": any(isinstance(c, callbacks.Checkpoint) for c in own)}
    defaults["enable_progress_bar"] = any(isinstance(c, callbacks.ProgressBar) for c in own)
    return Trainer(callbacks=list(own), **QUIET | defaults | options)


class Seen(Callback):
    def __init__(self):
        self.batches, self.rates = [], []

    def on_train_batch_start(self, trainer, task, batch, _):
        self.batches.append(batch["inputs"])
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.mark.parametrize("make", [text, own])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"limit_train_batches": 2, "limit_val_batches": 1}, 4),
        ({"limit_train_batches": 0.5, "limit_val_batches": 0.5}, 4),
        ({"limit_val_batches": 0}, 10),
        ({"accumulate_grad_batches": 2, "val_check_interval": 3}, 6),
        ({"check_val_every_n_epoch": 2, "log_every_n_steps": 1}, 10),
        ({"val_check_interval": "00:00:00:00"}, 10),
        ({"reload_dataloaders_every_n_epochs": 1}, 10),
        ({"min_steps": 7, "min_epochs": 2}, 10),
        ({"detect_anomaly": True, "inference_mode": False, "gradient_clip_val": 1}, 10),
        ({"precision": "bf16-mixed"}, 10),
        ({"precision": "bf16-true"}, 10),
        ({"precision": "64-true"}, 10),
        ({"profiler": "simple"}, 10),
        ({"profiler": "advanced"}, 10),
        ({"profiler": "pytorch"}, 10),
    ],
    ids=str,
)
def test_trainer_arguments(make, options, steps):
    (fitting := trainer(Checkpoints(), Progress(), max_epochs=2, **options)).fit(*make())
    assert fitting.global_step == Checkpoint.read(".").contents["global_step"] == steps


@ALL
def test_fast_dev_run_tries_everything_and_saves_nothing(make, tmp_path):
    (fitting := trainer(Checkpoints(), Progress(), fast_dev_run=2)).fit(*(pair := make()))
    assert fitting.global_step == 2
    assert "val/loss" in fitting.callback_metrics
    assert "test/loss" in fitting.test(pair[0], pair[1].val_dataloader(), verbose=False)[0]
    assert not (tmp_path / "checkpoints").exists()


def test_barebones():
    (fitting := Trainer(barebones=True, max_epochs=1, accelerator="cpu")).fit(*text())
    assert fitting.global_step == 5


@pytest.mark.parametrize("make", [text, own])
@pytest.mark.parametrize(
    "callback",
    [
        callbacks.DeviceStatsMonitor,
        callbacks.LearningRateMonitor,
        callbacks.ModelSummary,
        callbacks.TQDMProgressBar,
        partial(callbacks.EarlyStopping, "val/loss", patience=9),
        partial(callbacks.GradientAccumulationScheduler, {0: 1}),
        partial(callbacks.ModelCheckpoint, monitor="val/loss"),
        partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2),
        partial(callbacks.OnExceptionCheckpoint, "."),
        partial(callbacks.Timer, "01:00:00:00"),
    ],
    ids=lambda make: getattr(make, "func", make).__name__,
)
def test_callbacks(make, callback):
    fitting = trainer(callback(), max_epochs=2, logger=CSVLogger("."), log_every_n_steps=1)
    fitting.fit(*make())
    assert fitting.global_step == 10
    assert set(fitting.progress_bar_metrics) == {"train/loss", "val/loss"}


@ALL
@pytest.mark.parametrize(
    "averaging",
    [
        partial(callbacks.EMAWeightAveraging, decay=0.9),
        partial(callbacks.StochasticWeightAveraging, 0.01, 1),
    ],
    ids=["ema", "swa"],
)
def test_the_checkpoint_has_the_averaged_weights(make, averaging):
    task, data = make()
    trainer(averaging(), Checkpoints(), max_epochs=3).fit(task, data)
    torch.testing.assert_close(Checkpoint.read(".").weights, task.model.state_dict())
    if make is go:
        assert torch.equal(task.model.symmetries, GoNet(1, 1).symmetries)


@ALL
def test_overfitting_repeats_the_same_batches(make):
    trainer(seen := Seen(), overfit_batches=2, max_epochs=3).fit(*make())
    torch.testing.assert_close(seen.batches, seen.batches[:2] * 3)
    assert not torch.equal(*seen.batches[:2])


@pytest.mark.parametrize("options", [{"overfit_batches": 1}, {"limit_train_batches": 1}], ids=str)
def test_a_bare_buffer_under_a_limit(options):
    buffer = ShuffleBuffer(table(), batch_size=8, buffer_size=64)
    trainer(seen := Seen(), max_epochs=4, **options).fit(own()[0], buffer)
    distinct = {str(batch) for batch in seen.batches}
    assert len(distinct) == (1 if "overfit_batches" in options else 4)


def test_overfitting_resumes_in_the_middle():
    options = {"overfit_batches": 3, "num_sanity_val_steps": 0}
    trainer(Checkpoints(), max_steps=4, **options).fit(*own())
    resumed = trainer(seen := Seen(), max_steps=9, **options)
    resumed.fit(*own(), ckpt_path="checkpoints/last.ckpt")
    trainer(unbroken := Seen(), max_steps=9, **options).fit(*own())
    torch.testing.assert_close(seen.batches, unbroken.batches[4:])


@ALL
def test_testing_scores_as_validation_does(make):
    task, data = make()
    (tested,) = trainer().test(task, data.val_dataloader(), verbose=False)
    (validated,) = trainer().validate(task, data, verbose=False)
    assert tested == {name.replace("val/", "test/"): value for name, value in validated.items()}
    assert len(trainer().predict(task, data)) == len(data.predict_dataloader())


def test_the_test_set_is_used_whole():
    task, data = own()
    rows = {name: torch.cat([block[name] for block in table(20)]) for name in table()[0]}
    logits = task.eval()(rows["inputs"])
    (tested,) = trainer().test(task, data, verbose=False)
    assert tested["test/loss"] == pytest.approx(F.cross_entropy(logits, rows["targets"]).item())
    torch.testing.assert_close(torch.cat(trainer().predict(task, data)), logits)


@ALL
def test_data_without_a_test_set_is_refused(make):
    task, data = make()
    if make is own:
        data = ShuffleBufferDataModule(table(), table(), batch_size=8, buffer_size=64)
    with pytest.raises(UserError, match=r"no test set.*trainer\.validate"):
        trainer().test(task, data, verbose=False)


def test_a_manifests_test_rows():
    manifest = write_recordings()
    manifest.write_text(manifest.read_text().replace("5.wav,low,val", "5.wav,low,test"))
    data = SpeechDataModule(manifest, context=1, num_bins=8)
    task = FrameClassifier(SpeechDNN(8, 3, 3, [4]), data.facts)
    assert [key.removesuffix(".wav")[-4:] for key in data.test.keys] == ["low5"]
    assert len(torch.cat(trainer().predict(task, data))) == data.test.block_sizes.sum()
    assert "test/utterance_accuracy" in trainer().test(task, data, verbose=False)[0]


def test_a_subclass_keeps_its_own_test_step():
    class Own(Task):
        def test_step(self, batch, batch_idx):
            self.log("test/loss", 7.0, batch_size=1)

    task, data = own()
    assert trainer().test(Own(task.model), data, verbose=False) == [{"test/loss": 7}]


def test_prediction_carries_the_state():
    task, data = text()
    data.batch_size = 1
    expected = task.eval()(data.ids[data.split : -1, None].long())[0]
    for _ in range(2):
        found = torch.cat(trainer().predict(task, data))
        torch.testing.assert_close(found[: len(expected)], expected)


@pytest.mark.parametrize("make", [text, own])
@pytest.mark.parametrize("as_callback", [False, True])
def test_the_learning_rate_finder(make, as_callback):
    task, data = make(scheduler=partial(WarmupCosine, warmup=0.5))
    model, finder = copy.deepcopy(task.model), [callbacks.LearningRateFinder()] * as_callback
    fitting = trainer(seen := Seen(), Checkpoints(), *finder, max_steps=4)
    if not as_callback:
        assert Tuner(fitting).lr_find(task, datamodule=data).suggestion() == task.lr
    torch.manual_seed(1)
    fitting.fit(task, data)
    assert seen.rates == pytest.approx([share * task.lr for share in (0.5, 1, 1, 0.5)])
    assert type(task).load_from_checkpoint(".").lr == task.lr != 0.01

    optimizer = partial(OPTIONS["optimizer"], lr=task.lr)
    untouched, data = make(optimizer=optimizer, scheduler=partial(WarmupCosine, warmup=0.5))
    untouched.model.load_state_dict(model.state_dict())
    torch.manual_seed(1)
    trainer(max_steps=4).fit(untouched, data)
    torch.testing.assert_close(task.state_dict(), untouched.state_dict())


def test_the_finder_sets_a_subclasss_own_rate():
    class Own(Task):
        learning_rate = 0.5

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.learning_rate)

    task, data = own()
    found = Tuner(trainer(max_steps=1)).lr_find(task := Own(task.model), datamodule=data)
    assert task.learning_rate == found.suggestion()


@ALL
@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_batch_size_finder_stops_at_what_the_data_can_fill(make, mode):
    task, data = make()
    before = copy.deepcopy(task.state_dict())
    fitting = trainer(seen := Seen(), max_steps=2)
    size = Tuner(fitting).scale_batch_size(task, datamodule=data, mode=mode)
    torch.testing.assert_close(
        list(task.parameters()), [before[k] for k, _ in task.named_parameters()]
    )
    fitting.fit(task, data)
    assert fitting.global_step == 2
    assert 4 <= size == data.batch_size == seen.batches[0].shape[make in (text, lanes)]


def plateau(steps, checkpoint=None, **options):
    torch.manual_seed(0)
    scheduler = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)
    task, data = text(scheduler=scheduler)
    options = {"val_check_interval": 2, "check_val_every_n_epoch": None} | options
    fitting = trainer(seen := Seen(), Checkpoints(), max_steps=steps, **options)
    fitting.fit(task, data, ckpt_path=checkpoint)
    return seen.rates, task.state_dict()


@pytest.mark.parametrize("stop", [3, 4, 5, 10])
def test_a_plateau_follows_the_validations_and_resumes_exactly(stop):
    rates, weights = plateau(12)
    assert rates == [0.01 / 2**k for k in (0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4)]
    plateau(stop)
    later, resumed = plateau(12, "checkpoints/last.ckpt")
    assert later == rates[stop:]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


class OwnValidation(Task):
    metric = "val/loss"

    def validation_step(self, batch, batch_idx):
        self.log(self.metric, 7.0, batch_size=1)

    def on_validation_epoch_end(self):
        self.log_dict({"val_mine": 2.0, "value": 3.0})

    def on_validation_end(self):
        self.validated = True


def test_a_plateau_follows_a_subclasss_own_validation():
    scheduler = partial(ReduceLROnPlateau, factor=0.5, patience=0)
    task = OwnValidation(nn.Linear(3, 3), scheduler=scheduler, **OPTIONS)
    trainer(seen := Seen(), max_epochs=4).fit(task, own()[1])
    assert seen.rates[::5] == [0.01, 0.01, 0.005, 0.0025]
    task.metric = "val_loss"
    with pytest.raises(UserError, match="does not log"):
        trainer(max_epochs=1).fit(task, own()[1])


def test_a_subclasss_own_metrics_are_named_after_the_test():
    task, data = OwnValidation(nn.Linear(3, 3)), own()[1]
    (tested,) = trainer().test(task, data, verbose=False)
    assert tested == {"test/loss": 7, "test_mine": 2, "value": 3}
    assert "val/loss" in trainer().validate(task, data, verbose=False)[0]


def test_a_plateau_that_cannot_work_says_so():
    with pytest.raises(UserError, match="no validation"):
        plateau(2, limit_val_batches=0)
    with pytest.raises(UserError, match='must be "min"'):
        trainer(max_steps=1).fit(*text(scheduler=partial(ReduceLROnPlateau, mode="max")))


@ALL
def test_load_from_checkpoint(make, recwarn):
    loss = nn.CrossEntropyLoss(torch.rand(361 if make is go else 3), label_smoothing=0.1)
    task, data = make(loss=loss, scheduler=partial(WarmupCosine, warmup=0.2))
    trainer(Checkpoints(), max_steps=2).fit(task, data)
    loaded = type(task).load_from_checkpoint("checkpoints/last.ckpt")
    assert not [warning for warning in recwarn if "default" in str(warning.message)]
    assert repr(loaded) == repr(task)
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        task.load_from_checkpoint(".")
    assert getattr(loaded, "vocabulary", None) == getattr(task, "vocabulary", None)
    for each in (task, loaded):
        torch.manual_seed(0)
        trainer(max_steps=3).fit(each, data)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["text", "speech", "network", "images", "go"])
def test_load_from_a_checkpoint_of_the_command(name, pytestconfig):
    file = pytestconfig.rootpath / "tests" / "stored" / "version_1" / f"{name}.ckpt"
    kind = {"text": LanguageModel, "images": ImageClassifier, "go": ImageClassifier}
    with file.open("rb") as stream:
        task = kind.get(name, FrameClassifier).load_from_checkpoint(stream, map_location="cpu")
    torch.testing.assert_close(task.model.state_dict(), torchnerv.load(file).state_dict())
    assert task.config == Checkpoint.read(file).contents["torchnerv"]["config"]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_a_checkpoint_cannot_describe_is_asked_for():
    data, changed = own()[1], CharRNN(3, 4)
    trainer(Checkpoints(), max_steps=1).fit(Task(Doubled(3, 3), loss=F.nll_loss), data)
    with pytest.raises(UserError, match="does not describe its model: pass model="):
        Task.load_from_checkpoint(".")
    assert type(Task.load_from_checkpoint(".", model=Doubled(3, 3)).model) is Doubled

    changed.output = nn.Sequential(nn.Tanh(), changed.output)
    trainer(Checkpoints(), max_steps=1).fit(Task(changed), text()[1])
    with pytest.raises(UserError, match="does not describe its model"):
        Task.load_from_checkpoint(".")

    config = {"model": {"_target_": f"{__name__}.Doubled", "_args_": [3, 3]}}
    trainer(Checkpoints(), max_steps=1).fit(Task(Doubled(3, 3), config=config), data)
    with pytest.raises(UserError, match="trust_checkpoint"):
        Task.load_from_checkpoint(".")
    assert type(Task.load_from_checkpoint(".", trust_checkpoint=True).model) is Doubled


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, output: 8 * output),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 8 * inputs[0]),
        lambda layer: layer.weight.register_hook(torch.zeros_like),
        lambda layer: layer.requires_grad_(False),
    ],
    ids=["hook", "pre-hook", "gradient hook", "frozen"],
)
def test_a_model_that_would_come_back_otherwise_is_asked_for(change):
    task, data = own()
    change(task.model[0])
    trainer(Checkpoints(), max_steps=1).fit(task, data)
    with pytest.raises(UserError, match="pass model="):
        Task.load_from_checkpoint(".")


def test_a_subclass_loads_by_its_own_hyperparameters():
    class Own(Task):
        def __init__(self, width, **options):
            super().__init__(nn.Linear(3, width), loss=nn.NLLLoss(), **options)
            self.save_hyperparameters()

    trainer(Checkpoints(), max_steps=1).fit(Own(7), own()[1])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert Own.load_from_checkpoint("checkpoints/last.ckpt").model.out_features == 7


def test_a_last_batch_of_one_image_trains():
    model = nn.Sequential(Conv2d(1, 2, 2, batch_norm=True), Conv2d(2, 3, 2, batch_norm=True))
    blocks = [{"inputs": torch.randn(5, 1, 3, 3), "targets": torch.arange(5) % 3}]
    task = Task(model.append(nn.Flatten()))
    data = ShuffleBufferDataModule(blocks, batch_size=4, buffer_size=8)
    trainer(max_epochs=2).fit(task, data)
    assert [int(layer.norm.num_batches_tracked) for layer in model[:2]] == [4, 2]
    assert all(module.training for module in model.modules())
    data.batch_size = 1
    with pytest.raises(UserError, match="batches of one row"):
        trainer(max_epochs=1).fit(task, data)


def test_data_without_a_seed_follows_the_runs():
    def first_batch(seed):
        seed_everything(seed, verbose=False)
        trainer(seen := Seen(), max_steps=1).fit(*own())
        return str(seen.batches)

    assert first_batch(1) == first_batch(1) != first_batch(2)
