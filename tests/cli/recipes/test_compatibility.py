"""Sections of a config that are made for different kinds of data."""

import pytest

from tests.images import write_classes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("experiment=speech_dnn model=binary_cnn", "ConvNet does not fit: it takes $channels and"),
        ("experiment=speech_dnn model=char_rnn", "vocab_size from text, but the data is speech"),
        ("experiment=speech_lstm model=go", "is for Go games, but the data is speech"),
        ("experiment=binary_cnn model=speech_lstm", "takes $width from speech"),
        ("experiment=binary_cnn data=go", "For that data choose model=go"),
        ("model=speech_dnn", "takes its input_size from speech, but the data is text"),
        ("experiment=go data=speech model=speech_dnn", "the task ImageClassifier does not fit"),
        ("experiment=speech_dnn data=text model=char_rnn", "choose experiment=char_rnn or"),
        ("task._target_=torchnerv.tasks.Task", "keeps no vocabulary"),
        ("experiment=binary_cnn data=go model=go", "which takes no data.dataset"),
        ("data._target_=tests.cli.own.rows", "give the model's sizes as numbers"),
        ("~model", "there is no model._target_"),
    ],
)
def test_a_misfit_is_named_before_any_data_is_read(cli, refused, keys, message):
    assert message in refused(cli, "train", *keys.split(), "data.path=absent")


@pytest.mark.filterwarnings("ignore")
def test_a_configured_model_that_fails_at_the_first_batch(fit, refused):
    keys = "model._target_=torch.nn.Linear", "+model.in_features=4", "+model.out_features=3"
    said = refused(lambda: fit("Linear", "rows", *keys, targets="classes"))
    assert "inputs of torch.float32 [16, 3] and targets of torch.int64 [16]: mat1" in said


def test_parts_that_fit_in_another_experiment_still_train(cli):
    write_classes("images", 4)
    keys = "trainer.max_steps=1", "trainer.accelerator=cpu", "data.batch_size=4"
    cli("train", "experiment=go", "model=binary_cnn", "data=images", "data.path=images", *keys)
