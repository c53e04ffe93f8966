import importlib
import sys

import pytest
import torch

from tests.forks import forked_python
from tests.helpers import ROOT


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


def test_the_rehearsal_needs_no_hydra_and_no_extras(gpu_check, tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    absent = "hydra", "omegaconf", "safetensors", "sgfmill"
    for name in absent:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_ADDOPTS", "")  # -v changes how tests are listed
    loaded = forked_python("-c", "import gpu_check, sys; print(*sys.modules)").stdout.split()
    assert not {*absent} & {*loaded}

    def in_a_fork(arguments, _, environment):
        print(forked_python(*arguments, **environment).stdout)
        return "ok"

    monkeypatch.setattr(gpu_check, "outcome", in_a_fork)
    parts = "loops", "graphs-and-streams", "recipes", "gru", "other-tests"
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--rehearse", *parts])
    with pytest.raises(SystemExit, match="False"):
        gpu_check.main()
    printed = capsys.readouterr().out
    assert "tests/ops/rnn/test_gpu.py" in printed
    assert "tests/compiler/backends/triton/test_gpu.py" in printed
    assert printed.count("| spiking | one kernel ") == 1
    assert printed.count("| reset before ") == 2
    assert printed.count("| ok ") == 8
    assert printed.count("| speech_lstm ") == 2


@pytest.mark.parametrize(("code", "expected"), [("pass", "ok"), ("1 / 0", "FAILED")])
def test_a_stage_that_ends(gpu_check, code, expected):
    assert gpu_check.outcome(["-c", code], 60, None) == expected


def test_a_stage_that_hangs_gets_to_report(gpu_check, capfd):
    stage = "import time\ntry: time.sleep(300)\nfinally: print('so far')"
    assert gpu_check.outcome(["-c", stage], 3, None) == "OUT OF TIME"
    assert capfd.readouterr().out == "so far\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_fails_without_a_gpu():
    result = forked_python("scripts/gpu_check.py", check=False)
    assert result.returncode == 1
    assert "torch sees no GPU" in result.stderr
