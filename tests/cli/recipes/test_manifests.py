"""The commands on JSON Lines and on a wav.scp give what they give on a CSV manifest."""

import json
from pathlib import Path

import pytest

from tests.cli.tiny import TINY_SPEECH, metrics
from tests.speech import write_recordings
from torchnerv.data.readers.manifest import read_manifest


def test_train_evaluate_and_predict(cli, refused):
    rows = read_manifest(write_recordings())
    objects = ({"audio_filepath": r.key, "label": r.label, "split": r.split} for r in rows)
    Path("m.jsonl").write_text("\n".join(map(json.dumps, objects)))
    for split in ("train", "val"):
        Path(split).mkdir()
        lines = (f"{r.key} {r.key}\n" for r in rows if r.split == split)
        Path(split, "wav.scp").write_text("".join(lines))
    Path("text").write_text("".join(f"{r.key} {r.label}\n" for r in rows))
    kaldi = ["data.path=train/wav.scp", "data.val_path=val/wav.scp", "data.labels=text"]
    for run, data, held_out in [
        ("csv", ["data.path=manifest.csv"], "data.split=val"),
        ("jsonl", ["data.path=m.jsonl"], "data.split=val"),
        ("kaldi", kaldi, "data.path=val/wav.scp"),
    ]:
        cli("train", *TINY_SPEECH, *data, "trainer.max_steps=2", f"output_dir={run}")
        assert metrics(run) == metrics("csv")
        assert json.loads(cli("evaluate", f"checkpoint={run}").out) == pytest.approx(metrics(run))
        cli("predict", f"checkpoint={run}", held_out, f"output={run}.csv")
        assert Path(f"{run}.csv").read_text() == Path("csv.csv").read_text()
    Path("wav.scp").write_text("u touch ran |\n")
    piped = ("data.path=wav.scp", "data.allow_pipes=true", "output=piped.csv")
    assert "wav.scp, line 1 is a shell command" in refused(cli, "predict", "checkpoint=csv", *piped)
    assert not Path("ran").exists()
