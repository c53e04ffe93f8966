import shlex
import signal
from pathlib import Path

import lightning
import pytest
import torch
import yaml

import torchnerv
from tests.cli.one_process import WITNESS, assert_ranks_share
from tests.cli.tiny import CORPUS, TINY, assert_same_weights, logged, metrics
from tests.helpers import ROOT, python
from torchnerv.serialization.checkpoint import Checkpoint

UNLIMITED = [argument for argument in TINY if "max_steps" not in argument]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_learns_and_fills_the_run_folder(train, precision):
    printed = train("trainer.max_steps=60", "optimizer.lr=0.02", f"trainer.precision={precision}")
    files = {str(path.relative_to("run")) for path in Path("run").rglob("*.*")}
    assert files == {
        "config.yaml",
        "metrics.csv",
        "metrics.json",
        "curves.png",
        "checkpoints/best.ckpt",
        "checkpoints/last.ckpt",
    }
    assert metrics("run")["val/loss"] < 0.8  # 3.1 by chance, and 0.45 at best
    assert "Run folder: run" in printed.out
    assert "characters/s" in printed.err
    stored = torch.load("run/checkpoints/last.ckpt", weights_only=True)["torchnerv"]
    assert stored["format_version"] == 1
    assert stored["vocabulary"] == "".join(sorted(set(CORPUS)))
    assert stored["config"] == yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))


def test_a_quiet_run_in_the_c_locale():
    alphabet = "añо中🙂" + "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    Path("text.txt").write_text(alphabet * 3, "utf-8")
    options = {"cwd": ".", "LC_ALL": "C"}
    trained = python("-m", "torchnerv", "train", *TINY, **options)
    lines = [line for line in trained.stderr.splitlines() if line]
    assert [line for line in lines if not line.startswith(("char_rnn: ", "Training "))] == []
    sample = ("-m", "torchnerv", "sample", "checkpoint=run", "length=5")
    text = python(*sample, "prompt=añо中🙂", **options).stdout
    assert (text[:5], len(text)) == ("añо中🙂", 11)
    failed = python(*sample, "prompt=aé", check=False, **options)
    assert failed.returncode == 1
    assert failed.stderr.splitlines() == [
        "error: the prompt has characters that are not in the vocabulary: 'é' (U+00E9)"
    ]


def test_seed_zero_repeats_also_with_a_bom_and_crlf(train):
    Path("windows.txt").write_text(CORPUS, "utf-8-sig", newline="\r\n")
    train("seed=0", "output_dir=a")
    train("seed=0", "output_dir=b", "data.path=windows.txt")
    train("seed=1", "output_dir=c")
    assert_same_weights("a", "b")
    assert metrics("a") == metrics("b") != metrics("c")


@pytest.mark.parametrize("size", [0, 1, 200])
def test_too_little_text_names_the_size_that_trains(cli, refused, size):
    command = ("train", "data.path=short.txt", "model.hidden_size=4", "trainer.max_steps=2")
    Path("short.txt").write_text("a" * size)
    line = refused(cli, *command)
    assert "one batch needs 2,633" in line
    assert "data.batch_size" in line
    assert not Path("runs").exists()
    for enough in (2633, 5000):
        Path("short.txt").write_text(("abc" * 2000)[:enough])
        cli(*command, f"output_dir=run{enough}")
        assert Checkpoint.read(f"run{enough}").contents["global_step"] == 2


@pytest.mark.parametrize(
    ("stop", "folder"), [(5, "run"), (7, "resumed"), (17, "resumed"), (18, "run"), (19, "run")]
)
def test_a_resumed_run_equals_an_unbroken_one(cli, train, stop, folder):
    """An epoch has 18 steps."""
    options = ("model.dropout=0.3", "data.shuffle=true", "scheduler.step_size=3")
    options += ("trainer.log_every_n_steps=2", "trainer.val_check_interval=7")
    train(*options, "trainer.max_steps=26", "output_dir=unbroken")
    train(*options, f"trainer.max_steps={stop}")
    cli("train", "checkpoint=run", "trainer.max_steps=26", f"output_dir={folder}")
    assert_same_weights(folder, "unbroken")
    assert metrics(folder) == metrics("unbroken")
    for name in ("train/loss", "val/loss"):
        resumed, unbroken = logged(folder, name), logged("unbroken", name)
        assert resumed.items() >= unbroken.items()
        assert resumed.keys() - unbroken.keys() <= {stop - 1}  # a run logs its last step


@pytest.mark.parametrize("first", ["max_epochs=1", "max_steps=18", "max_steps=5"])
@pytest.mark.parametrize("then", ["max_epochs=3", "max_steps=54"])
def test_limits_in_epochs_and_steps_combine_across_a_resume(cli, train, refused, first, then):
    train("trainer.max_steps=54", "output_dir=unbroken")
    cli("train", *UNLIMITED, f"trainer.{first}")
    resume = ("train", "checkpoint=run", "output_dir=run")
    assert "nothing to train" in refused(cli, *resume)
    cli(*resume, f"trainer.{then}")
    assert_same_weights("run", "unbroken")
    assert "finished at step 54" in cli(*resume, f"trainer.{then}").err
    assert "nothing to train" in refused(cli, *resume, "trainer.max_epochs=2")


def test_a_resumed_run_keeps_added_trainer_keys_and_names_what_it_drops(cli, train, refused):
    train("+trainer.limit_val_batches=1", "trainer.precision=64", "callbacks.progress.unit=letters")
    resume = ("train", "checkpoint=run", "trainer.max_steps=6")
    printed = cli(*resume, "trainer.precision=32", "output_dir=on")
    assert "typed again: callbacks.progress\n" in printed.err
    assert Checkpoint.read("on").section("trainer", False)["limit_val_batches"] == 1


def test_max_time_counts_the_whole_run(cli, train, refused):
    limits = ("trainer.max_steps=-1", "trainer.max_time=00:00:00:01")
    train(*limits)
    assert "max_time" in refused(cli, "train", "checkpoint=run")
    assert "scheduler needs" in refused(train, *limits, "scheduler=cosine", "output_dir=cosine")


class PressCtrlC(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 4:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_ctrl_c_saves_at_the_next_update(cli, train, capsys):
    options = ("trainer.max_steps=12", "trainer.accumulate_grad_batches=2")
    train(*options, "output_dir=unbroken")
    with pytest.raises(SystemExit, match="130"):
        train(*options, f"+callbacks.press._target_={__name__}.PressCtrlC")
    assert Checkpoint.read("run").contents["global_step"] == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    cli(*shlex.split(capsys.readouterr().err.rpartition("torchnerv ")[2]))
    assert_same_weights("run", "unbroken")


def test_a_diverged_model_is_not_saved(train, refused):
    assert "has diverged" in refused(train, "optimizer.lr=1e38", "trainer.max_steps=30")
    assert not Path("run/checkpoints").exists()
    train()  # its folder is free for another try


def test_without_logger_callbacks_or_scheduler(train):
    printed = train("~logger", "callbacks=null", "scheduler=false")
    assert {path.name for path in Path("run").iterdir()} == {
        "config.yaml",
        "metrics.json",
        "curves.png",
    }
    assert "torchnerv sample" not in printed.out


def test_validation_by_epochs(cli):
    cli("train", *UNLIMITED, "trainer.max_epochs=2", "trainer.check_val_every_n_epoch=1")
    assert list(logged("run", "val/loss")) == [17, 35]


def test_a_run_folder_inside_the_data_is_not_text(cli, train):
    train("data.path=.")
    assert yaml.safe_load(cli("evaluate", "checkpoint=run").out) == metrics("run")


def test_a_history_saved_with_semicolons_is_refused_and_kept(cli, train, refused):
    train()
    edited = Path("run/metrics.csv").read_text().replace(",", ";")
    Path("run/metrics.csv").write_text(edited)
    line = refused(cli, "train", "checkpoint=run", "trainer.max_steps=6", "output_dir=run")
    assert "metrics.csv is no longer as training wrote it" in line
    assert Path("run/metrics.csv").read_text() == edited


def test_best_is_the_lowest_validation_loss(cli, train):
    Path("text.txt").write_text("ab" * 950 + "aabb" * 25)  # the end rewards learning less
    train("trainer.max_steps=40", "trainer.val_check_interval=2", "optimizer.lr=0.01")
    losses = logged("run", "val/loss")
    best = min(losses, key=losses.get)
    assert best < 39
    assert Checkpoint.read("run/checkpoints/best.ckpt").contents["global_step"] == best + 1
    assert metrics("run")["val/loss"] == losses[39]


@pytest.mark.filterwarnings("ignore:.*the epoch restarts")
def test_another_alphabet_never_renumbers_the_vocabulary(cli, train, refused):
    train()
    vocabulary = torchnerv.load("run").vocabulary.characters
    Path("fewer.txt").write_text("the mat " * 100)
    Path("more.txt").write_text("the Zoo! " * 100)
    resume = ("train", "checkpoint=run", "trainer.max_steps=6")
    cli(*resume, "data.path=fewer.txt", "output_dir=fewer")
    assert torchnerv.load("fewer").vocabulary.characters == vocabulary
    assert "'Z' (U+005A)" in refused(cli, *resume, "data.path=more.txt")
    assert "holds a run" in refused(cli, *resume, "data.path=fewer.txt", "output_dir=run")
    printed = train("init_from=run", "data.path=more.txt", "output_dir=more", "optimizer.lr=0")
    assert "loaded for the old characters" in printed.err
    old, new, ids = torchnerv.load("run"), torchnerv.load("more"), torch.arange(len(vocabulary))
    assert new.vocabulary.characters == vocabulary + "!Z"
    torch.testing.assert_close(new(ids)[0][:, :-2], old(ids)[0])


def test_init_from_takes_the_weights_alone(train):
    train()
    train("init_from=run", "optimizer.lr=0", "trainer.max_steps=1", "seed=5", "output_dir=same")
    assert_same_weights("run", "same")
    assert Checkpoint.read("same").contents["global_step"] == 1
    printed = train("init_from=run", "model.num_layers=2", "output_dir=deeper")
    assert "gru.weight_ih_l1 is absent in the checkpoint" in printed.err


@pytest.mark.parametrize("folder", ["my run", "é, [1]", "a=b", "it's $5", "1e3"])
def test_odd_paths_and_the_command_that_we_print(cli, train, folder):
    Path("text.txt").rename(f"{folder}.txt")
    printed = train(f"data.path={folder}.txt", f"output_dir={folder}")
    assert Path(folder, "metrics.json").exists()
    command = shlex.split(printed.out.rpartition("torchnerv ")[2])
    assert len(cli(*command, "length=7").out) == 8


def test_a_sweep_makes_a_folder_for_each_value(train, refused):
    train("-m", "model.hidden_size=4,8")
    assert [torchnerv.load(f"run/{i}").gru.hidden_size for i in (0, 1)] == [4, 8]
    line = refused(train, "-m", "seed=1,2", "trainer.devices=2", "output_dir=ranks")
    assert "several ranks" in line
    assert not list(Path().glob("ranks/*/*"))


def test_two_ranks_equal_one_with_twice_the_batch(cli, train, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = ("-m", "torchnerv", "train", "trainer.devices=2", WITNESS)
    keys = (*(a for a in TINY if "output_dir" not in a), "data.batch_size=3")
    python(*command, *keys, cwd=".", PYTHONPATH=ROOT)
    (folder,) = Path("runs").iterdir()
    assert_ranks_share(folder)
    first, second = Checkpoint.read(folder).contents["torchnerv"]["ranks"]
    assert not torch.allclose(first["state"], second["state"])
    evaluated = yaml.safe_load(cli("evaluate", f"checkpoint={folder}").out)
    assert metrics(folder) == pytest.approx(evaluated, abs=1e-6)

    train()
    torch.testing.assert_close(Checkpoint.read(folder).weights, Checkpoint.read("run").weights)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.path=missing.txt", "there is no file or folder"),
        ("data.encoding=ascii", "set data.encoding"),
        ("data.batch_size=0", "data.batch_size must be at least 1"),
        ("data.val_fraction=0", "data.val_fraction must be above 0"),
        ("data.batchsize=3", "there is no key data.batchsize"),
        ("experiment=char", "choose from alexnet, binary_cnn, binary_net, char_rnn"),
        ("model.hidden_size=big", "hidden_size must be an integer"),
        ("model.vocab_size=3", "the text needs"),
        ("model.vocab_size=100000", "over the limit of 65,536"),
        ("+callbacks.checkpoints.folder=elsewhere", "set output_dir instead"),
        ("optimizer.lr=-1", "learning rate"),
        ("trainer.max_steps=0", "nothing to train"),
        ("trainer.precision=17", "trainer: "),
        ("seed=x", "seed must be a whole number"),
        ("checkpoint=text.txt", "no checkpoint"),
        ("data.path=${x}.txt", "For a plain ${ write \\${"),
        ("trainer.max_time=60", "DD:HH:MM:SS"),
        ("trainer.accumulate_grad_batches=0", "must be above 0"),
        ("+trainer.enable_progress_bar=false", "callbacks.progress=null"),
        ("scheduler.step_size=0", "optimizer or scheduler: "),
        ("model.embedding_size=-1", "cannot build torchnerv.models.CharRNN"),
        ("sample_length=-1", "sample_length must be"),
        ("output_dir=null", "output_dir must be a path"),
        ("book.txt", "write KEY=VALUE"),
        ("name=é(", "For plain text, write \"name='é('\""),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(train, refused, argument, message):
    assert message in refused(train, argument)
    assert not Path("run").exists()


def test_a_finished_run_is_never_written_over(cli, train, refused):
    train()
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    assert "holds a run already, and seed is 0 there and 1 here" in refused(train, "seed=1")
    train("model.embedding_size=4", "output_dir=other")
    assert "model.embedding_size is 4 there" in refused(train, "output_dir=other")
    assert "origin is None there" in refused(train, "init_from=run")
    resume = ("train", "checkpoint=run", "output_dir=run")
    assert "set it above 4" in refused(cli, *resume)
    for change in ("model.hidden_size=8", "optimizer=adamw"):
        assert "init_from=" in refused(cli, *resume, "trainer.max_steps=8", change)
    earlier = ("checkpoint=run/checkpoints/best.ckpt", "trainer.max_steps=8")
    assert "holds a run already" in refused(cli, *resume, *earlier)
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before
    Path("config.yaml").write_text("mine")
    assert "a config.yaml of its own" in refused(train, "output_dir=.")


@pytest.mark.real_data
def test_singas_recipe_learns_shakespeare(cli, real_data):
    path = real_data / "text" / "tinyshakespeare.txt"
    cli(
        "train",
        f"data.path={path}",
        "trainer.max_steps=400",
        "model.hidden_size=128",
        "output_dir=run",
    )
    assert len(torchnerv.load("run").vocabulary) == 65
    assert metrics("run")["val/loss"] < 2.3  # the best table of character pairs gives 2.48
