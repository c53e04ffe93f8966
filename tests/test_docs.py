"""The Python in these pages runs, and what they show of its output is current."""

import re
import runpy
import subprocess
from unittest.mock import patch

import pytest
import torch

from tests.compiler.backends.c.running import require
from tests.helpers import ROOT
from tests.speech import write_recordings
from torchnerv import fusion_report, scan
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.errors import FusionWarning


def run(page, **names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return text, names


def test_the_scan_page():
    text, names = run("scan.md")
    assert f"```text\n{names['text']}\n```" in text


def test_the_fuse_page(tmp_path):
    """Each loop has the verdict that its comment gives."""
    text, script = (ROOT / "docs" / "fuse.md").read_text("utf-8"), tmp_path / "train.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), "utf-8")
    with pytest.warns(FusionWarning, match="plain_loops"):
        names = runpy.run_path(str(script))
    assert f"```text\n{names['report'].replace(str(script), script.name)}\n```" in text
    fused = "model", "returns_to_go", "mean_rate", "forced", "settle", "plain_loops"
    report = "\n".join(fusion_report(names[name]) for name in fused)
    found = re.findall(r"^(\w+) .*train.py:(\d+) in \S+: (.*)", report, re.MULTILINE)
    lines = enumerate(script.read_text("utf-8").splitlines(), 1)
    marked = {str(k): m for k, line in lines if (m := re.search(r"# (fused|plain):? ?(.*)", line))}
    assert [line for _, line, _ in found] == [*marked]
    for verdict, line, detail in found:
        assert verdict == marked[line][1], detail
        assert marked[line][2] in detail


def test_the_page_on_c(tmp_path, monkeypatch):
    require("cc")
    monkeypatch.chdir(tmp_path)
    text, names = run("c.md")
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", text, re.DOTALL)[1])
    subprocess.run(re.search(r"```sh\n(cc .*)", text)[1].split(), check=True)
    sound = torch.randn(150, 1, 1)
    written = subprocess.check_output(["./amp"], input=sound.numpy().tobytes())
    found = torch.frombuffer(bytearray(written), dtype=torch.float32).view_as(sound)
    torch.testing.assert_close(found, scan(names["step"], names["init"], sound)[1])


def test_the_compiler_page():
    text, names = run("compiler.md")
    assert f"```text\n{names['text'].replace('<string>', 'train.py')}\n```" in text


def test_the_page_on_the_compilers_stages():
    with patch.dict(OPERATIONS):  # the page adds one
        text, names = run("internals.md")
    *shown, time_loop = re.findall(r"```text\n(.*?)\n```", text, re.DOTALL)
    *made, source = names["texts"].values()
    assert shown == made

    def on_any_processor(code):
        return " ".join(re.sub(r"(own_features\(.*), \d+\)", r"\1)", code).split())

    assert on_any_processor(time_loop) in on_any_processor(source)


def test_the_buffers_page():
    _, names = run("buffers.md")
    torch.testing.assert_close(names["line"].weight, torch.ones(1, 3), atol=1e-3, rtol=0)
    assert names["state"].shape == (1, 4, 64)
    assert len(list(names["resumed"])) == len(names["buffer"]) - 1


@pytest.mark.filterwarnings("ignore")
def test_the_network_page(tmp_path, monkeypatch):
    pytest.importorskip("soundfile")
    monkeypatch.chdir(tmp_path)
    write_recordings()
    text, names = run("network.md")
    assert f"```text\n{names['net'].plan()}\n```" in text
    assert f"```mermaid\n{names['net'].mermaid()}\n```" in text
    assert names["trainer"].callback_metrics["val/utterance_accuracy"] == 1


@pytest.mark.filterwarnings("ignore")
def test_the_training_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, names = run("training.md")
    right = names["logits"].argmax(1) == names["test"][0]["targets"]
    assert names["scores"]["test/accuracy"] == pytest.approx(right.float().mean().item())


def test_the_convolution_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, names = run("conv.md")
    torch.testing.assert_close(names["outputs"], names["model"](names["images"]))


def test_the_layers_page_and_the_readme():
    text, names = run("layers.md")
    assert f">>> gru.explain(ids)\n{names['gru'].explain(names['ids'])!r}" in text
    _, names = run("../README.md", model=torch.nn.GRU(3, 4))
    assert "has torchnerv's kernels" in fusion_report(names["model"])
    assert names["output"].shape == (100, 3, 256)
    torch.testing.assert_close(names["ys"][1], (0.9 * names["x"][0] + names["x"][1]).tanh())


@pytest.mark.gpu
def test_the_gpu_page():
    assert run("gpu.md")[1]["output"].is_cuda


def test_every_link_within_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, file, anchor)
