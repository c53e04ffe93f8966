"""What earlier versions have stored opens whole."""

import pytest
import torch

import torchnerv
from tests.helpers import ROOT
from tests.stored.write import write_data
from torchnerv.serialization.checkpoint import FORMAT_VERSION, Checkpoint

STORED = ROOT / "tests" / "stored"


def test_every_version_is_kept():
    for version in range(1, FORMAT_VERSION + 1):
        assert len(list(STORED.glob(f"version_{version}/*.ckpt"))) >= 5


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("*/*.ckpt")), ids=lambda file: f"{file.parent.name}-{file.stem}"
)
def test_it_gives_its_outputs_and_goes_on_training(cli, file, recwarn):
    inputs, expected = torch.load(file.with_name("calls.pt"))[file.stem]
    for path in (file, file.with_suffix(".safetensors")):
        torch.testing.assert_close(torchnerv.load(path)(inputs), expected)
    write_data()
    cli("train", f"checkpoint={file}", "trainer.max_steps=3", "output_dir=on")
    (state, *_) = Checkpoint.read("on").contents["optimizer_states"][0]["state"].values()
    assert state["step"] == 3
    if file.stem not in ("speech", "network"):  # whose filterbanks may round otherwise here
        assert not [w for w in recwarn if "the epoch restarts" in str(w.message)]
