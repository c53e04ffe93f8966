"""Runs that have ended, and the same command given again."""

from pathlib import Path

import pytest

from tests.cli.runs.test_faults import fault, saved_step
from tests.cli.tiny import TINY, assert_same_weights, metrics

UNLIMITED = [argument for argument in TINY if "max_steps" not in argument]
OFTEN = ("trainer.max_steps=100", "trainer.val_check_interval=3")


def early_stopping(**options):
    """By default no validation after the first counts as an improvement."""
    options = {"monitor": "val/loss", "patience": 2, "min_delta": 100} | options
    options["_target_"] = "lightning.pytorch.callbacks.EarlyStopping"
    return [f"+callbacks.stop.{key}={value}" for key, value in options.items()]


def files():
    paths = [Path("run"), *Path("run").rglob("*")]
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


@pytest.mark.parametrize(
    ("keys", "cause", "step"),
    [
        (["trainer.max_steps=4"], "trainer.max_steps=4", 4),
        (["trainer.max_epochs=1"], "trainer.max_epochs=1", 18),
        (["trainer.max_steps=-1", "trainer.max_time={microseconds:300000}"], "max_time", None),
        ([*OFTEN, *early_stopping()], "callbacks.stop", 9),
        ([*OFTEN, *early_stopping(), "+trainer.min_steps=20"], "callbacks.stop", 20),
        ([*OFTEN, *early_stopping(stopping_threshold=50)], "callbacks.stop", 3),
        (
            ["trainer.max_epochs=9", "trainer.check_val_every_n_epoch=1", *early_stopping()],
            "callbacks.stop",
            54,
        ),
    ],
)
def test_the_same_command_says_so_and_writes_nothing(cli, keys, cause, step):
    cli("train", *UNLIMITED, *keys)
    before, figures = files(), metrics("run")
    printed = cli("train", *UNLIMITED, *keys)
    assert f"finished at step {step or saved_step():,} by " in printed.err
    assert (cause in printed.err, "goes on" in printed.err) == (True, False)
    assert f"val/loss {figures['val/loss']:.4f}" in printed.out
    assert files() == before

    for name in ("metrics.json", "curves.png"):  # as after a kill that follows the last checkpoint
        Path("run", name).unlink()
    assert "finished at" in cli("train", *UNLIMITED, *keys).err
    assert metrics("run") == figures
    changed = {path.name for path, state in files().items() if state != before[path]}
    assert changed == {"run", "metrics.json", "curves.png"}


def test_more_patience_goes_on(cli, train, refused):
    train(*OFTEN, *early_stopping(patience=4), "output_dir=unbroken")
    train(*OFTEN, *early_stopping())
    resume = ("train", "checkpoint=run", "output_dir=run")
    assert "(EarlyStopping) leaves nothing to train" in refused(cli, *resume, *early_stopping())
    with pytest.raises(SystemExit, match="143"):
        train(*OFTEN, *early_stopping(patience=4), *fault("SIGTERM", 10))
    assert "goes on from step 11" in train(*OFTEN, *early_stopping(patience=4)).err
    assert saved_step() == saved_step("unbroken") == 15
    assert_same_weights("run", "unbroken")
    cli(*resume, "trainer.max_steps=17")
    assert saved_step() == 17


def test_ctrl_c_uses_up_no_patience(train):
    with pytest.raises(SystemExit, match="130"):
        train(*OFTEN, *early_stopping(), *fault("SIGINT", 6))
    assert "goes on from step 7" in train(*OFTEN, *early_stopping()).err
    assert saved_step() == 9


def test_more_time_goes_on(cli, train):
    train("trainer.max_steps=-1", "trainer.max_time={microseconds:300000}")
    more = f"trainer.max_steps={(limit := saved_step() + 2)}"
    cli("train", "checkpoint=run", "output_dir=run", "trainer.max_time=00:01:00:00", more)
    assert saved_step() == limit


def test_a_dry_run_from_a_checkpoint_names_its_own_limit(cli, train, refused):
    train()
    keys = ("checkpoint=run", "output_dir=run", "trainer.max_steps=9", "+trainer.fast_dev_run=true")
    assert "trainer.fast_dev_run leaves nothing to train" in refused(cli, "train", *keys)
