"""The package as users get it, run outside the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, python


def not_in_a_checkout(folder, names):
    outputs = ("runs", "dist") if Path(folder) == ROOT else ()
    return shutil.ignore_patterns(".*", "__*cache__", *outputs)(folder, names)


def from_a_wheel(source):
    python("-m", "build", "--no-isolation", "--outdir", source / "dist", source)  # via the sdist
    return next(source.glob("dist/*.whl"))


def from_git(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", [from_a_wheel, from_git])
def test_trains_once_installed(tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=not_in_a_checkout)
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site)
    python("-m", "pip", "install", *options, origin(source))
    shutil.rmtree(source)
    assert (site / "torchnerv" / "py.typed").exists()

    place = {"cwd": tmp_path, "PYTHONPATH": site}
    found = python("-c", "from torchnerv.cli import main; print(main.config_folder())", **place)
    assert found.stdout.strip() == str(site / "torchnerv" / "conf")
    small = ("trainer.max_steps=2", "model.hidden_size=8", "data.val_fraction=0.001")
    assert "Run folder: runs" in python(site / "bin" / "torchnerv", "train", *small, **place).stdout
