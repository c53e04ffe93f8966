"""What the docs show of training, loading and exporting one's own model."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.cli.tiny import metrics
from tests.helpers import ROOT


def test_the_docs_own_model_and_data(cli, refused, monkeypatch):
    pages = ROOT / "docs" / "training.md", ROOT / "docs" / "checkpoints.md"
    text, names = "".join(page.read_text("utf-8") for page in pages), {}
    module, experiment, loading = re.findall(r"```(?:py|yaml)\n(.*?)```", text, re.DOTALL)
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/sums.yaml").write_text(experiment)
    Path("sums.py").write_text(module)
    monkeypatch.syspath_prepend(Path.cwd())
    command = re.search(r"PYTHONPATH=\. torchnerv (.*)", text)[1].split()
    cli(*command)
    exec(loading, names)
    assert names["total"].item() == pytest.approx(6, abs=0.2)
    assert "finished at step 200" in cli(*command).err
    assert "trust_checkpoint" in refused(cli, "evaluate", "checkpoint=runs/sums")
    scored = cli("evaluate", "checkpoint=runs/sums", "trust_checkpoint=true")
    assert json.loads(scored.out) == metrics("runs/sums")
    for line in re.findall(r"^torchnerv (.*runs/sums.*)", text, re.MULTILINE):
        cli(*line.split())
    torch.manual_seed(0)
    x = torch.randn(40, 3)[20:]
    expected = names["model"](x).detach()
    written = np.loadtxt("sums.csv", np.float32, skiprows=1, ndmin=2)
    (exported,) = onnxruntime.InferenceSession("sums.onnx").run(None, {"inputs": x.numpy()})
    torch.testing.assert_close([torch.tensor(written), torch.tensor(exported)], [expected] * 2)
    monkeypatch.setattr(torch, "randn", torch.rand)  # other data under the same configuration
    assert "on the same data" in refused(cli, *command)
