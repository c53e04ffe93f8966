"""What is particular to the kernels of "triton_tiled" and can be checked without a GPU."""

import inspect
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT, python
from tests.ops.rnn.conftest import on
from tests.rnn_case import Case
from torchnerv.ops.gru.triton.plan import Chip, plan

tl = pytest.importorskip("triton.language")

from triton.runtime import interpreter  # noqa: E402

from tests.ops.rnn.compile_ahead import CHIPS  # noqa: E402
from torchnerv.ops.gru.triton import launch, tiled  # noqa: E402

INTERPRETED = pytest.mark.parametrize("target", on("cpu", "triton_tiled"), indirect=True)
MASKED = Case(steps=3, batch=18, hidden=40, lengths=True, resets=True)


@given(
    st.integers(1, 10**5),
    st.integers(1, 10**5),
    st.sampled_from([(2, False), (4, False), (4, True), (8, True)]),
    st.sampled_from(list(CHIPS.values())),
)
def test_programs_that_wait_for_each_other_all_run_at_once(batch, hidden, numbers, chip):
    chosen = plan(batch, hidden, *numbers, chip)
    assert 1 <= chosen.grid[0] * chosen.grid[1] <= chip.programs
    assert chosen.depth >= 16


@pytest.fixture
def grids(monkeypatch):
    """Has the interpreter run a launch's programs side by side, and lists the launches' grids.

    One program runs at a time, and gives way only where it waits at a barrier. So each gets as far
    ahead of the others as the barriers let it, and a missing one gives wrong values every time.
    """
    builder, seen, turn = interpreter.interpreter_builder, [], threading.Condition()
    call, atomic = interpreter.GridExecutor.__call__, builder.create_atomic_rmw

    def give_way_when_waiting(op, pointer, value, *rest):
        index = builder.grid_idx
        turn.notify_all()
        if not value.data.any():
            turn.wait(0.01)
            builder.grid_idx = index
        return atomic(op, pointer, value, *rest)

    def side_by_side(executor, *args, **options):
        kernel, programs = executor.fn, []

        def run(index, arguments):
            with turn:
                builder.grid_idx = index
                kernel(**arguments)

        def collect(**arguments):
            programs.append((builder.grid_idx, arguments))
            if len(programs) == builder.grid_dim[0] * builder.grid_dim[1]:
                seen.append(builder.grid_dim[:2])
                with ThreadPoolExecutor(len(programs)) as pool:
                    list(pool.map(run, *zip(*programs, strict=True)))

        collect.__signature__, executor.fn = inspect.signature(kernel), collect
        return call(executor, *args, **options)

    monkeypatch.setattr(builder, "create_atomic_rmw", give_way_when_waiting)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", side_by_side)
    return seen


@INTERPRETED
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    ("case", "programs", "grid"),
    [
        (MASKED, 6, (2, 3)),  # a tile each
        (replace(MASKED, steps=2, batch=130), 4, (2, 2)),  # one group has two blocks of rows
        (replace(MASKED, steps=2, hidden=70), 2, (1, 2)),  # one part has two blocks of units
    ],
)
def test_programs_side_by_side(target, grids, monkeypatch, reset_after, case, programs, grid):
    monkeypatch.setattr(launch, "_chip", lambda device: Chip(programs, 10**5))
    target.check(replace(case, reset_after=reset_after))
    assert set(grids) == {grid}


@INTERPRETED
def test_side_by_side_they_need_their_barrier(target, grids, monkeypatch):
    monkeypatch.setattr(launch, "_chip", lambda device: Chip(6, 10**5))
    monkeypatch.setattr(tiled, "meet", lambda *_: None)
    with pytest.raises(AssertionError, match="output: "):
        target.check(MASKED)


@INTERPRETED
@pytest.mark.parametrize("hidden", [100, 130])
@pytest.mark.usefixtures("plans_for_tf32")
def test_the_plans_for_tf32(target, hidden):
    target.check(replace(MASKED, hidden=hidden, batch=3), torch.float32)


def test_says_why_it_declines_the_cpu():
    code = "import torch, torchnerv.nn as nn; nn.GRU(2, 3, backend='triton')(torch.zeros(4, 2))"
    assert "needs an NVIDIA GPU" in python("-c", code, check=False, TRITON_INTERPRET=0).stderr


def compiled(capability, variants, **environment):
    command = ("-m", "tests.ops.rnn.compile_ahead", capability, *variants)
    lines = python(*command, TRITON_INTERPRET=0, **environment).stdout.splitlines()
    kernels = [json.loads(line) for line in lines]
    assert {kernel["variant"] for kernel in kernels} == set(variants)
    for kernel in kernels:
        kind = kernel["variant"].split(",")[0]
        assert kernel["shared"] <= CHIPS[capability].shared_bytes, kernel
        assert kernel["spilled"] <= 64, kernel
        assert kernel["tf32"] == (kind == "tf32"), kernel
        assert kernel["matrix_units"] == (kind != "float32"), kernel
        assert kernel["cooperative"], kernel
    return kernels


# Each tile, in each way to multiply.
VARIANTS = [
    "tf32,8,16,masked",
    "tf32,256,64,before",
    "bfloat16,1024,32,masked",
    "tf32,1024,64,masked",
    "float16,512,4096,masked",
    "float32,200,50,plain",
]


@pytest.mark.parametrize("capability", [80, 90])
def test_compiles_and_fits(capability):
    names = {kernel["kernel"] for kernel in compiled(capability, VARIANTS)}
    assert names == {"tiled.forward", "tiled.backward"}


def test_length_batch_and_direction_cause_no_compile():
    variants = [f"tf32,256,{batch},before" for batch in (64, 1, 7)]
    assert len({kernel["hash"] for kernel in compiled(90, variants)}) == 2


@pytest.mark.skipif(
    "TORCHNERV_OLD_TRITON" not in os.environ,
    reason="TORCHNERV_OLD_TRITON does not name a folder with Triton 3.6",
)
def test_compiles_on_the_oldest_triton():
    path = {"PYTHONPATH": ROOT / os.environ["TORCHNERV_OLD_TRITON"]}
    assert python("-c", "import triton; print(triton.__version__)", **path).stdout.startswith("3.6")
    compiled(90, VARIANTS[:5], **path)
