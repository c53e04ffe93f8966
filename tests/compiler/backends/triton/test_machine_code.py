"""Kernels compile for real chips and fit them, which needs no GPU."""

import json
import os

import pytest

from tests.helpers import ROOT, python
from torchnerv.compiler.backends.triton.kernel import MOST_SPILLED_BYTES

pytest.importorskip("triton")

KINDS = {
    "operations,bfloat16": "registers",  # all primitives at once, which no registers can hold
    "spiking,float16": "registers",
    "crf,float64": "registers",
    "backtrace": "registers",
    "slstm,tf32": "dot",
    "slstm,bfloat16": "dot",
    "resetting,float64": "dot",
    "zoneout_lstm": "graph",
}


@pytest.mark.parametrize(
    ("capability", "oldest"), [(80, True), (90, False), (90, True), (80, False)]
)
def test_each_strategy_and_dtype(capability, oldest):
    """`python -m tests.compiler.backends.triton.compile_ahead` does the same for every loop."""
    if oldest and "TORCHNERV_OLD_TRITON" not in os.environ:
        pytest.skip("TORCHNERV_OLD_TRITON does not name a folder with Triton 3.6")
    path = {"PYTHONPATH": ROOT / os.environ["TORCHNERV_OLD_TRITON"]} if oldest else {}
    command = "-m", "tests.compiler.backends.triton.compile_ahead", capability, *KINDS
    lines = python(
        *command, TRITON_INTERPRET=0, TRITON_DISABLE_LINE_INFO=1, **path
    ).stdout.splitlines()
    passes = [json.loads(line) for line in lines]
    assert {(own["variant"], own["kind"]) for own in passes} == set(KINDS.items())
    for own in passes:
        assert [own["registers"], own["spilled"]] == own["by_cuobjdump"], own
        assert own["shared"] <= own["limit"], own
        assert own["spilled"] <= MOST_SPILLED_BYTES or "operations" in own["variant"], own
        assert own["matrix_units"] == (own["kind"] == "dot"), own
