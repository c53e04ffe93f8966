import pytest
import torch

from tests.helpers import python


def test_the_rehearsal_needs_no_hydra_and_no_extras(tmp_path):
    pytest.importorskip("triton")
    for name in ("hydra", "omegaconf", "safetensors", "sgfmill"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    parts = "loops", "graphs-and-streams", "recipes", "gru", "other-tests"
    environment = {"PYTHONPATH": tmp_path, "PYTEST_ADDOPTS": ""}  # -v changes how tests are listed
    printed = python("scripts/gpu_check.py", "--rehearse", *parts, **environment).stdout
    assert "tests/ops/rnn/test_gpu.py" in printed
    assert "tests/compiler/backends/triton/test_gpu.py" in printed
    assert printed.count("| spiking | one kernel ") == 1
    assert printed.count("| reset before ") == 3
    assert printed.count("| ok ") == 9
    assert printed.count("| speech_lstm ") == 2


def test_a_stage_that_hangs_gets_to_report():
    stage = "import time\ntry: time.sleep(300)\nfinally: print('so far')"
    code = f"import gpu_check; print(gpu_check.outcome(['-c', {stage!r}], 3, None))"
    assert python("-c", code, PYTHONPATH="scripts").stdout == "so far\nOUT OF TIME\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_fails_without_a_gpu():
    result = python("scripts/gpu_check.py", check=False)
    assert result.returncode == 1
    assert "torch sees no GPU" in result.stderr
