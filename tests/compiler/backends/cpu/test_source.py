"""The generated source, and its cache on disk."""

import ast
from pathlib import Path
from unittest.mock import patch

import pytest
from torch import nn

from tests.helpers import python
from tests.loops.cases import Cell, check, compare, leaf, looped, plain
from torchnerv.compiler.backends import cpu
from torchnerv.compiler.backends.cpu.primitives import machine_code
from torchnerv.nn import Concat, Network


def test_names_never_enter_it():
    name, member = 'a";exit()#', "import os\nc"
    cell = Cell(plain)
    cell.add_module(member, cell.mix)
    net = Network({"x": 3}, {name: cell}, {name: ["x", f"{name}@-1"]}, name, {name: 3}).double()
    assert net.source() == looped(plain).source()
    check(net)


def test_a_reason_for_not_fusing_stays_a_comment():
    def changing(cell, x, h):
        setattr(cell, "a\nb = 1", object())
        return x + h

    source = looped(changing).source()
    assert "b = 1" in source
    assert not ast.parse(source).body


def test_it_depends_on_the_structure_alone():
    def source(rate=0.5, **options):
        return looped(lambda cell, x, h: rate * plain(cell, x, h), **options).source()

    assert source() == source(rate=0.3, fill=2) == source(delay=1)
    assert len({source(), source(width=4), source(delay=-2)}) == 3


def test_what_needs_no_state_is_outside_the_loop():
    layers = {"join": Concat(), "mix": nn.Linear(48, 32), "h": nn.Tanh()}
    net = Network({"x": 16}, layers, {"join": ["x", "h@-1"], "mix": "join", "h": "mix"}, "h")
    assert "fused, with 1 product in the loop, 1 before it:" in net.plan()

    def products(tree):
        names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        return sorted(name for name in names if name in ("multiply", "add_outer"))

    tree = ast.parse(net.source())
    loops = [n for n in ast.walk(tree) if isinstance(n, ast.For) and n.target.id == "s"]
    assert [products(loop) for loop in loops] == [["multiply"]] * 2
    assert products(tree) == ["add_outer"] * 2 + ["multiply"] * 4


def test_other_sizes_and_numbers_need_no_new_machine_code():
    cell = Cell(plain).double()

    def run(steps, batch, rate, count):
        compare(
            lambda h, x: (h := cell(x, h) * rate + count, h),
            leaf(batch, 3),
            leaf(steps, batch, 3),
            cell.parameters(),
        )

    run(5, 2, 0.5, 1)
    with patch.object(machine_code, "compile_object", side_effect=AssertionError):
        for arguments in [(9, 3, 0.25, 2), (1, 1, 1.0, 0.5), (300, 70, 1, 0)]:
            run(*arguments)


LATER = """
import sys, torch
from tests.loops.cases import looped, plain
from torchnerv.compiler.backends.cpu.primitives import machine_code
if sys.argv[1:]:
    machine_code.compile_object = None
looped(plain)(torch.ones(50, 7 + len(sys.argv), 3).double())[0]["h"].sum().backward()
looped(lambda cell, x, h: cell.norm(x + h).sigmoid(), norm=torch.nn.LayerNorm(3)).plan()
print("torch._dynamo" in sys.modules or "sympy" in sys.modules)
"""


def test_a_later_process_compiles_nothing():
    python("-c", LATER)
    assert python("-c", LATER, "later").stdout.split() == ["False"]


def test_an_interrupted_compile_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path))
    arguments = lambda h, x: (h.atan().erf() + x.exp2(), None), leaf(2, 5), leaf(4, 2, 5)
    with patch("os.replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        compare(*arguments)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    compare(*arguments)


def test_no_constant_from_outside_the_fingerprinted_folder_reaches_machine_code():
    """The cache would go on serving the code that was compiled for its earlier value."""
    imported = {
        alias.name
        for file in Path(cpu.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and not node.module.startswith(cpu.__name__)
        for alias in node.names
        if alias.name.isupper()
    }
    shown_in_the_source = {"DTYPES", "REDUCTIONS", "ROLES"}
    assert imported - shown_in_the_source == {"EXTENSION_FILE"}  # which only launching reads
