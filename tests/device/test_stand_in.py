"""A stand-in device changes torch for a whole process, so each of these tests starts one."""

import json

import pytest

from tests.forks import forked_python

RECIPES = ["char_rnn", "speech_dnn", "speech_lstm", "binary_cnn", "go"]


@pytest.mark.parametrize(
    ("file", "chosen"), [("cases", "test_a_recipe"), ("cases", "not test_a_recipe"), ("loops", "")]
)
def test_the_cases(file, chosen):
    options = ("-q", "--tb=short", "-k", chosen, f"tests/device/{file}.py")
    printed = forked_python("-m", "pytest", *options, PYTHONPATH="scripts").stdout
    assert " passed" in printed
    assert "skipped" not in printed


def counted(*arguments):
    return json.loads(forked_python("scripts/count_launches.py", "--json", *arguments).stdout)


def test_no_recipe_waits_and_the_gru_takes_few_launches():
    found = counted("data.batch_size=4")
    assert {name: counts["waits"] for name, counts in found.items()} == dict.fromkeys(RECIPES, 0)
    assert found["speech_lstm"]["launches"] < 200
    longer = counted("char_rnn", "data.batch_size=4", "data.chunk_size=100")
    assert list(longer) == ["char_rnn"]
    assert 10 < longer["char_rnn"]["launches"] <= found["char_rnn"]["launches"] < 150


def test_the_count_sees_waits_and_launches():
    small = ("char_rnn", "model.hidden_size=8", "model.backend=stepped")
    (found,) = counted(*small, "trainer.log_every_n_steps=1").values()
    assert found["launches"] > 500
    assert found["waits"] > 0


def test_a_loops_launches_do_not_grow_with_its_length():
    found = counted("--loops", "advantages", "crf", "viterbi")
    for counts in found.values():
        assert 0 < min(counts["launches"]) == max(counts["launches"]) < 20
        assert counts["waits"] == 0
    assert len(found) == 3
