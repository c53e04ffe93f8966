import ctypes
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import torchnerv
from tests.cli.commands.test_export_c import Compiled
from tests.cli.tiny import assert_same_weights, logged, metrics
from tests.tables import TINY_FORECAST, hourly, write_table
from torchnerv.serialization.checkpoint import Checkpoint

# The rate leaps after five steps, so that no later validation is the best.
ERRATIC = ("scheduler=step", "scheduler.step_size=5", "scheduler.gamma=1000")


@pytest.fixture
def train(cli):
    write_table()
    return lambda *keys: cli("train", *TINY_FORECAST, "trainer.max_steps=3", *keys)


def windows(frame, origins, rows):
    values = frame.iloc[:, 1:].to_numpy()
    return torch.tensor(np.stack([values[origin + np.array(rows)] for origin in origins]))


def test_it_learns_a_season_and_what_another_column_tells(train):
    write_table(rows=900)
    train("trainer.max_steps=150", "optimizer.lr=0.01", "data.targets=[load,power]")
    scores = metrics("run")
    assert scores["test/mse"] < 0.05 < 0.9 < scores["test/mse_last_season"]
    assert torchnerv.load("run").helps[1] == 1


def test_the_best_weights_are_scored_as_the_papers_do_and_used_everywhere(cli, train):
    train(*ERRATIC, "trainer.val_check_interval=2", "trainer.max_steps=8", "data.split=[200,40,50]")
    history, scores, model = logged("run", "val/mse"), metrics("run"), torchnerv.load("run")
    assert scores["val/mse"] == min(history.values()) < history[7]
    assert json.loads(cli("evaluate", "checkpoint=run").out) == scores
    assert_same_weights("run", "run/checkpoints/best.ckpt")

    frame, origins = hourly(), range(240, 287)
    past, future = windows(frame, origins, range(-30, 0)), windows(frame, origins, range(4))
    std = torch.tensor(frame.iloc[:200, 1:].std(ddof=0).to_numpy())
    forecasts = {"": model(past), "_last_value": past[:, -1:], "_last_season": past[:, -24:-20]}
    for name, forecast in forecasts.items():
        expected = ((forecast.detach() - future) / std).square().mean()
        assert scores[f"test/mse{name}"] == pytest.approx(float(expected), rel=1e-5)

    cli("predict", "checkpoint=run", "output=next.csv")
    written = pd.read_csv("next.csv")
    assert written["date"].tolist() == [f"2024-01-17 {hour}:00:00" for hour in range(12, 16)]
    expected = model(windows(frame, [300], range(-30, 0)))[0].detach()
    np.testing.assert_allclose(written[["load", "wind", "power"]], expected, rtol=1e-6)


def test_a_run_goes_on_exactly_and_chooses_as_if_it_had_not_stopped(cli, train):
    keys = (*ERRATIC, "trainer.val_check_interval=4")
    train(*keys, "trainer.max_steps=9", "output_dir=whole")
    train(*keys, "trainer.max_steps=5")
    assert "holds this run" in train(*keys, "trainer.max_steps=5").err
    cli("train", "checkpoint=run", "trainer.max_steps=9", "output_dir=rest")
    assert_same_weights("whole", "rest")
    assert metrics("run")["val/mse"] < metrics("rest")["val/mse"]  # step 5 is no candidate now
    states = [Checkpoint.read(folder).contents["training"] for folder in ("whole", "rest")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert metrics("whole") == metrics("rest")


@pytest.mark.parametrize("offset", [0, 1e9])
def test_exports_take_and_give_the_tables_units(cli, train, offset):
    frame = hourly().rename(columns={"wind": 'w"${x}*/'}).assign(level=7.0)
    frame["power"] += offset
    frame.to_csv("table.csv", index=False)
    train("optimizer.lr=0.01", "data.targets=[power,level]")
    weights = Checkpoint.read("run").contents
    weights["state_dict"]["model.helps"][0] = 1
    torch.save(weights, "helped.ckpt")
    model = torchnerv.load("helped.ckpt")
    past = (
        windows(frame, [100, 200], range(-30, 0))
        .contiguous()
        .to(torch.float64 if offset else torch.float32)
    )
    expected = model(past).detach()
    assert (expected[..., 0] - offset - 50).abs().max() < 10
    assert (expected[..., 1] - 7).abs().max() < 1e-6

    cli("export", "checkpoint=helped.ckpt", "output=m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == [*frame][1:]
    (found,) = session.run(None, {"inputs": past.numpy()})
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)

    cli("export", "checkpoint=helped.ckpt", "output=m.c")
    code = Compiled()
    assert (code.strings("columns"), code.strings("targets")) == ([*frame][1:], ["power", "level"])
    state, found = ctypes.create_string_buffer(2**20), past.new_empty(expected.shape)
    library = ctypes.CDLL(Path("m.so").absolute())
    library.m_reset(state)
    library.m_process(
        state, *(ctypes.c_void_p(x.data_ptr()) for x in (past, found)), ctypes.c_size_t(2)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_predict_on_another_table(cli, train, refused):
    hourly().rename(columns={"wind": "=$a_$"}).to_csv("table.csv", index=False)
    train()
    cli("predict", "checkpoint=run", "output=a.csv")
    other = hourly().rename(columns={"wind": "=$a_$", "load": "LOAD"}).iloc[-30:, ::-1]
    other.assign(note="x").to_csv("other.csv", sep=";", decimal=",", index=False)
    predict = ("predict", "checkpoint=run", "data.path=other.csv", "output=b.csv")
    Path("b.png").write_text("mine")
    assert "b.png exists" in refused(cli, *predict)
    cli(*predict, "overwrite=true")
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    assert Path("b.csv").read_text() == Path("a.csv").read_text().replace("load", "LOAD")
    assert Path("b.csv").read_text().startswith("date,LOAD,'=$a_$,power\n")
    for frame, message in [
        (other[1:], "the model needs 30"),
        (other.assign(power=None), "power has no value"),
        (other.assign(date=pd.date_range("2024", periods=30)), "trained on one every 3600 seconds"),
    ]:
        frame.to_csv("other.csv", index=False)
        assert message in refused(cli, *predict, "overwrite=true")


def test_a_table_that_has_grown_or_changed(cli, train, refused):
    train()
    write_table(rows=400)
    assert json.loads(cli("evaluate", "checkpoint=run").out) == metrics("run")
    hourly().assign(wind=lambda x: 10 * x["wind"]).to_csv("table.csv", index=False)
    assert "has changed since training" in refused(cli, "evaluate", "checkpoint=run")
    Path("table.csv").rename("other.csv")
    assert "[0, 300, 0]" in cli("evaluate", "checkpoint=run", "data.path=other.csv").err
    train("init_from=run", "data.path=other.csv", "output_dir=new")
    ratio = torchnerv.load("new").scale / torchnerv.load("run").scale
    assert ratio.tolist() == pytest.approx([1, 10, 1])
    longer = ("checkpoint=new", "data.horizon=5", "trainer.max_steps=9", "output_dir=longer")
    assert "model.horizon is 4" in refused(cli, "train", *longer)
