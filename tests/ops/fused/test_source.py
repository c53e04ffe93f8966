"""The generated source, and its cache on disk."""

import ast
import inspect
import subprocess
import sys

from torch import nn

from tests.ops.fused.cases import Cell, check, looped, plain
from torchnerv.nn import Concat, Network
from torchnerv.ops.fused.cpu import store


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
    assert products(tree) == ["add_outer"] + ["multiply"] * 4


LATER = """
import sys, torch
from numba.core import event
from tests.ops.fused.cases import looped, plain
with event.install_recorder("numba:run_pass") as passes:
    looped(plain)(torch.ones(50, 7, 3).double().requires_grad_())[0]["h"].sum().backward()
looped(lambda cell, x, h: cell.norm(x + h).sigmoid(), norm=torch.nn.LayerNorm(3)).plan()
print(len(passes.buffer), "torch._dynamo" in sys.modules or "sympy" in sys.modules)
"""


def test_a_later_process_compiles_nothing_for_other_sizes(request):
    store.load.cache_clear()  # an earlier test's kernels may lie in another folder
    check(looped(plain))
    printed = subprocess.check_output([sys.executable, "-c", LATER], cwd=request.config.rootpath)
    assert printed.split() == [b"0", b"False"]


def test_tracebacks_can_show_it():
    source = "def kernel(job):\n    return 1 / job\n"
    assert inspect.getsource(store.load(source)) == source
