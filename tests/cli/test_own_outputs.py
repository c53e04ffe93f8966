"""`predict` and `export` for the user's own model and data."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import torchnerv
from tests.cli.own import SIZES, X
from tests.serialization.test_onnx import streamed

OWN, TRUSTED = "tests.cli.own", ("checkpoint=run", "trust_checkpoint=true")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def fit(cli):
    def run(model, data, *keys, loss="torch.nn.CrossEntropyLoss", **options):
        Path("mine/experiment").mkdir(parents=True, exist_ok=True)
        experiment = {
            "defaults": [{"override /model": None}, {"override /data": None}],
            "model": {"_target_": f"{OWN}.{model}"},
            "data": {"_target_": f"{OWN}.{data}", **options},
            "task": {"_target_": "torchnerv.tasks.Task"},
            "loss": {"_target_": loss},
        }
        Path("mine/experiment/e.yaml").write_text(f"# @package _global_\n{yaml.dump(experiment)}")
        short = ("trainer.max_steps=2", "trainer.accelerator=cpu", "output_dir=run")
        cli("train", "--config-dir", "mine", "experiment=e", *short, *keys)
        return torchnerv.load("run", trust_checkpoint=True).requires_grad_(False)

    return run


@pytest.fixture
def predict(cli):
    """Returns the header and the numbers of a table, or an array. Keeps what was said."""

    def run(output, *keys):
        run.said = cli("predict", *TRUSTED, f"output={output}", "overwrite=true", *keys).err
        if output.endswith(".npy"):
            return torch.from_numpy(np.load(output))
        header, *rows = csv.reader(Path(output).read_text().splitlines())
        return header, torch.tensor([[float(cell or -1) for cell in row] for row in rows])

    return run


def labelled(logits):
    chances, labels = logits.softmax(1).max(1)
    return torch.stack([labels, chances], 1)


def test_classes_and_new_data_without_targets(fit, predict, cli, refused):
    model = fit("Linear", "rows", targets="classes")
    header, table = predict("new/a.csv")
    assert header == ["label", "probability"]
    torch.testing.assert_close(table, labelled(model(X)))
    assert "the validation set" in predict.said
    assert "Wrote 50 rows" in predict.said

    np.save("new x, y.npy", x := torch.randn(1001, 3).index_fill(0, torch.tensor(3), torch.nan))
    torch.testing.assert_close(predict("a.npy", "data.path=new x, y.npy"), model(x), equal_nan=True)
    assert "the test set" in predict.said
    with pytest.warns(UserWarning, match="1 rows have outputs that are NaN"):
        assert predict("a.csv", "data.path=new x, y.npy")[1][3, 0] == -1
    assert torch.equal(predict("a.csv", "columns=values")[1], predict("a.npy"))

    np.save("wide.npy", np.zeros((2, 4), np.float32))
    before = {file: file.read_bytes() for file in Path().glob("*.*")}
    for message, *keys in [
        ("cannot take inputs of torch.float32 [2, 4]", "output=a.npy", "data.path=wide.npy"),
        ("part of the data", "output=wide.npy", "data.path=wide.npy"),
        ("No such file", "output=a.npy", "data.path=absent.npy"),
        ("unexpected keyword argument 'rows'", "output=a.npy", "+data.rows=3"),
        ("must end in .csv", "output=a.ark"),
        ("only to speech", "output=a.csv", "level=frame"),
        ("labels or values", "output=a.csv", "columns=all"),
    ]:
        assert message in refused(cli, "predict", *TRUSTED, "overwrite=true", *keys)
    for command in (("predict", "output=b.csv"), ("export", "output=b.onnx")):
        assert "set trust_checkpoint=true" in refused(cli, *command, "checkpoint=run")
    assert {file: file.read_bytes() for file in Path().glob("*.*")} == before


def test_a_regression_in_double_precision(fit, predict, cli):
    model = fit("Linear", "rows", "trainer.precision=64", loss="torch.nn.MSELoss", targets="values")
    header, table = predict("a.csv")
    assert header == ["value_0", "value_1", "value_2"]
    torch.testing.assert_close(table, model(X.double()).float())
    torch.testing.assert_close(predict("a.npy"), model(X.double()))
    assert "takes inputs [batch, 3]" in cli("export", *TRUSTED, "output=m.onnx").err
    torch.testing.assert_close(next(streamed([X])), table)


def test_several_binary_labels(fit, predict):
    yes = fit("Linear", "rows", loss="torch.nn.BCEWithLogitsLoss", targets="flags")(X).sigmoid()
    header, table = predict("a.csv")
    assert header[:3] == ["label_0", "probability_0", "label_1"]
    assert torch.equal(table[:, ::2].bool(), yes > 0.5)
    torch.testing.assert_close(table[:, 1::2], torch.where(yes > 0.5, yes, 1 - yes))


def test_an_unknown_loss_goes_by_the_targets(fit, predict):
    model = fit("Linear", "rows", loss=f"{OWN}.Loss", targets="classes")
    torch.testing.assert_close(predict("a.csv")[1], labelled(model(X)))
    torch.testing.assert_close(predict("a.csv", "+data.targets=false")[1], model(X))
    assert "set columns=labels" in predict.said
    table = predict("a.csv", "+data.targets=false", "columns=labels")[1]
    torch.testing.assert_close(table, labelled(model(X)))


def test_sequences_come_out_in_the_readers_order(fit, predict, cli):
    model = fit("Recurrent", "sequences", targets="classes")
    expected = torch.cat([model(x)[0] for x in X.split(SIZES) if len(x)])
    torch.testing.assert_close(predict("a.csv")[1], labelled(expected))
    for lanes, steps in ((1, 1), (2, 50), (4, 4), (20, 3)):
        keys = f"data.batch_size={lanes}", f"+data.chunk_size={steps}", "+data.targets=false"
        torch.testing.assert_close(predict("a.npy", *keys), expected)
    said = cli("export", *TRUSTED, "output=m.onnx", "+data.batch_size=1").err
    assert "takes inputs [time, batch, 3], state [1, batch, 3]" in said
    x = X.view(25, 2, 3)
    torch.testing.assert_close(torch.cat([*streamed(x.split([1, 24]), 2)]), model(x)[0])


def test_a_model_without_state_on_sequences(fit, predict, cli):
    model = fit("Linear", "sequences", targets="classes")
    torch.testing.assert_close(predict("a.npy"), model(X))
    assert "takes inputs [time, batch, 3]" in cli("export", *TRUSTED, "output=m.onnx").err


def test_a_validation_set_in_the_place_of_a_test_set_is_named(fit, predict):
    model = fit("Linear", "Buffered")
    torch.testing.assert_close(predict("a.npy"), model(X))
    assert "the validation set" in predict.said


def test_plain_loaders_are_put_in_order_and_the_hooks_apply(fit, predict):
    model = fit("Linear", "Plain", options={"scale": 2, "loader": "torch"})
    for key in ("scale=7", "loader=buffer"):
        torch.testing.assert_close(predict("a.npy", f"+data.options.{key}"), model(2 * X))
    torch.testing.assert_close(predict("a.npy", "+data.options.loader=bare"), model(X[:5]))
    assert "the prediction set" in predict.said


def test_random_ids_are_trainings_and_export_with_any_length(fit, predict, cli):
    model = fit("Bag", "tokens", "seed=5")
    torch.manual_seed(5)
    ids = torch.randint(5, (12, 6), dtype=torch.int32)
    torch.testing.assert_close(predict("a.npy"), model(ids))
    cli("export", *TRUSTED, "output=m.onnx")
    (given,) = onnxruntime.InferenceSession("m.onnx").get_inputs()
    assert (given.type, given.shape) == ("tensor(int32)", ["batch", "time"])
    torch.testing.assert_close(next(streamed([ids[:1, :2]])), model(ids[:1, :2]))
