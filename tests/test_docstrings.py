"""Every example in a docstring runs and prints what it shows."""

import doctest
import importlib
import inspect

import pytest
import torch

import torchnerv.nn
from tests.helpers import ROOT


def find_examples():
    """Import only the modules that have an example, since some others need an extra."""
    found = []
    for file in sorted((ROOT / "torchnerv").rglob("*.py")):
        if ">>> " in file.read_text("utf-8"):
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            found += doctest.DocTestFinder().find(
                importlib.import_module(name), extraglobs={"torch": torch, "nn": torch.nn}
            )
    return {test.name: test for test in found if test.examples}


EXAMPLES = find_examples()
NEED_ONNX = {"torchnerv.serialization.onnx.export_onnx"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    if name in NEED_ONNX:
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(EXAMPLES[name], out=report.append)
    assert not result.failed, "".join(report)


def test_no_example_is_overlooked():
    prompts = sum(
        line.lstrip().startswith(">>> ")
        for file in (ROOT / "torchnerv").rglob("*.py")
        for line in file.read_text("utf-8").splitlines()
    )
    assert sum(len(test.examples) for test in EXAMPLES.values()) == prompts


@pytest.mark.parametrize("name", torchnerv.nn.__all__)
def test_each_public_class_and_function_of_nn_has_an_example(name):
    public = getattr(torchnerv.nn, name)
    members = [getattr(public, n) for n in public.__all__] if inspect.ismodule(public) else [public]
    for member in members:
        assert f"{member.__module__}.{member.__qualname__}" in EXAMPLES
