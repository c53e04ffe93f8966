"""A function's tree is found wherever its source is kept, and only if that is what was loaded."""

import ast
import doctest
import importlib
import linecache
import sys
import zipfile
from itertools import count
from types import CellType, CodeType, FunctionType

import pytest

from torchnerv.autofuse.syntax.source import NoSource, definition_of

NUMBERS = count()

FORMS = '''\
from __future__ import annotations
import functools, math as m
try:
    import os.path
except ImportError:
    pass

def recursive(n: Unknown, scale=lambda x: x):
    """Text."""
    return m.sqrt(n) + recursive(n - 1) if n else os.getcwd()

first, second = lambda x: x + 1, lambda x: (lambda: x + 2)

class _Outer(*(lambda: [__builtins__["object"]])()):
    @functools.cache
    @staticmethod
    def __decorated(self):
        return self.__hidden

    def method(self, __y):
        total = 0
        def inner():
            nonlocal total
            global first
            total += __y + inner() + super().method() + "é" * first
            class Local:
                def deep(self):
                    return [__y for _ in self.__z]
        return inner
'''


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(text, zipped=False):
        name, data = f"written_{next(NUMBERS)}", text if isinstance(text, bytes) else text.encode()
        if zipped:
            with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
                archive.writestr(f"{name}.py", data)
            monkeypatch.syspath_prepend(tmp_path / "all.zip")
        else:
            (tmp_path / f"{name}.py").write_bytes(data)
        importlib.invalidate_caches()
        importlib.import_module(name)
        return sys.modules.pop(name)

    return load


def functions_in(code, names):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if inner.co_flags & 1 and inner.co_name != "<listcomp>":
                cells = tuple(CellType() for _ in inner.co_freevars)
                yield FunctionType(inner, names, closure=cells)
            yield from functions_in(inner, names)


@pytest.mark.parametrize(
    ("text", "zipped"),
    [
        (FORMS, False),
        (FORMS, True),
        (FORMS.replace("\n", "\r\n"), False),
        (FORMS.encode("utf-8-sig"), False),
        (f"# coding: latin-1\n{FORMS}".encode("latin-1"), False),
    ],
    ids=["file", "zip", "crlf", "bom", "latin-1"],
)
def test_every_kind_of_function_is_found(imported, text, zipped):
    module = imported(text, zipped)
    functions = functions_in(module.__loader__.get_code(module.__name__), vars(module))
    found = [definition_of(function) for function in functions]
    names = [(getattr(node, "name", None) or ast.unparse(node), kind) for node, kind, _ in found]
    assert sorted(names, key=str) == sorted(
        [
            *[("recursive", None), ("lambda x: x", None), ("lambda x: x + 1", None)],
            *[("lambda x: lambda: x + 2", None), ("lambda: x + 2", None)],
            ("lambda: [__builtins__['object']]", None),
            *[("__decorated", "_Outer"), ("method", "_Outer"), ("inner", "_Outer")],
            ("deep", "Local"),
        ],
        key=str,
    )
    assert {flags for *_, flags in found} == {module.annotations.compiler_flag}


STEP = "def step(x):\n    for t in x:\n        x = x * 2\n        x = x + 0.0\n    return x\n"


@pytest.mark.parametrize(
    "edit",
    [
        ("* 2", "* 3"),
        ("* 2", "+ 2"),
        ("0.0", "0  "),
        ("0.0", "-0."),
        ("        x = x +", "    x = x +"),
        ("def", "\ndef"),
        ("step(x)", "step(x, *y)"),
        ("return x", "return ("),
    ],
)
def test_an_edited_file_is_not_believed(imported, tmp_path, edit):
    module = imported(STEP)
    (tmp_path / f"{module.__name__}.py").write_text(STEP.replace(*edit))
    with pytest.raises(NoSource, match="edited since the import"):
        definition_of(module.step)


def test_an_edit_elsewhere_and_a_reload_do_no_harm(imported, tmp_path):
    module = imported(STEP)
    file = tmp_path / f"{module.__name__}.py"
    file.write_text(f"{STEP}more = 1\n")
    assert definition_of(module.step).node.lineno == 1
    file.write_text(edited := STEP.replace("* 2", "* 30"))
    exec(compile(edited, str(file), "exec"), names := {})
    assert "30" in ast.unparse(definition_of(names["step"]).node)


def test_missing_source(imported, tmp_path):
    exec(STEP, names := {})
    module = imported(STEP)
    (tmp_path / f"{module.__name__}.py").unlink()
    for function in (names["step"], module.step):
        with pytest.raises(NoSource, match="cannot be found"):
            definition_of(function)


def test_a_notebook_compiles_each_statement_by_itself(monkeypatch):
    cell = "import math\nf = lambda: math.sqrt(2)\nif 1:\n import os\n g = lambda: os.f(math.f())\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    names = {}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), names)
    assert [definition_of(names[name]).node.lineno for name in "fg"] == [2, 5]


def test_a_doctest():
    text = ">>> def f(): return 1\n>>> definition_of(f).node.name\n'f'"
    test = doctest.DocTestParser().get_doctest(text, {"definition_of": definition_of}, "t", "t", 0)
    assert doctest.DocTestRunner().run(test) == (0, 2)


def test_asserts_that_pytest_has_rewritten(monkeypatch):
    def checked(xs):
        for x in xs:
            assert all(y > 0 for y in x), "positive"
            if x:
                continue
            assert x or xs
        if xs:
            assert len(xs) == 1

    assert "@pytest_ar" in checked.__code__.co_names
    assert definition_of(checked).node.name == "checked"
    lines = [line.replace("  continue", "  break   ") for line in linecache.getlines(__file__)]
    monkeypatch.setitem(linecache.cache, __file__, (0, None, lines, __file__))
    with pytest.raises(NoSource):
        definition_of(checked)


@pytest.mark.filterwarnings("error")
def test_source_is_not_warned_of_again(imported):
    with pytest.warns((DeprecationWarning, SyntaxWarning)):
        module = imported('def f(x):\n    return x is 1, "\\d"\n')
    assert definition_of(module.f).node.name == "f"
