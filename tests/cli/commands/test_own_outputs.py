"""`predict` and `export` for the user's own model and data."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.cli.own import SIZES, X
from tests.cli.tiny import OWN, TRUSTED
from tests.serialization.test_onnx import streamed

pytestmark = pytest.mark.filterwarnings("ignore")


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
    loss = "torch.nn.functional.binary_cross_entropy_with_logits"
    yes = fit("Linear", "rows", "+loss._partial_=true", loss=loss, targets="flags")(X).sigmoid()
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


def test_a_further_field_is_never_left_out_of_a_graph(fit, predict, cli, refused):
    model = fit("Conditioned", "with_knobs")
    torch.testing.assert_close(predict("a.npy"), 2 * model(X))
    assert "also takes the batches' knobs" in refused(cli, "export", *TRUSTED, "output=m.onnx")
