"""Imports go one way, wherever in a file they stand, and the compiler knows nothing built on it."""

import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torchnerv"

LAYERS = [
    *(["errors"], ["_compat"], ["_aliases"], ["utils"], ["compiler"], ["loops"], ["ops"], ["nn"]),
    *(["autofuse"], ["models"], ["serialization"], ["data"], ["tasks"], ["go"], ["cli"]),
    ["__main__"],
]
STAGES = [["unsupported"], ["ir"], ["frontend", "passes"], ["backends"], ["runtime"]]
CLI = [
    *(["overrides"], ["messages", "keys"], ["launch"], ["runs"], ["recipes"], ["commands"]),
    *(["hydra_app"], ["job"], ["main"]),
]
"""Each may import those of the lists before its own."""

BUILT_ON_THE_COMPILER = re.compile(
    r"\b(Network|OneHot|Conv[12]d|CharRNN|ConvNet|GoNet|SpeechDNN|Lightning|Hydra)\b"
    r"|\b(GRU|LSTM|RNN)s?\b"
    r"|torchnerv[./](loops|ops|nn|models|go|cli)\b"
)


def modules_in(package):
    files = sorted(package.rglob("*.py"))
    names = (".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files)
    return {name.removesuffix(".__init__"): file for name, file in zip(names, files, strict=True)}


def named_in(node, package):
    """Yield the dotted names that a node of a syntax tree imports."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = package[: len(package) + 1 - node.level] if node.level else []
        home = ".".join(filter(None, [*start, node.module]))
        yield from (f"{home}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        yield from (arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant))


@cache
def imports_of(package):
    """Return the modules of a package that each of its modules imports."""
    modules, graph = modules_in(package), {}
    for module, file in modules.items():
        parts = list(file.relative_to(package.parent).parts[:-1])
        nodes = ast.walk(ast.parse(file.read_text("utf-8")))
        names = (name for node in nodes for name in named_in(node, parts))
        homes = (name if name in modules else name.rpartition(".")[0] for name in names)
        graph[module] = {home for home in homes if home in modules} - {module}
    return graph


def against_the_order(graph, parent, order):
    """Return the imports between a package's children that do not go down in the order."""
    ranks = {name: rank for rank, names in enumerate(order) for name in names}
    child = {m: m.removeprefix(f"{parent}.").split(".")[0] for m in graph if f"{parent}." in m}
    assert {*child.values()} == {*ranks}, "give each child its place in the order"
    return [
        f"{module} imports {other}"
        for module, own in child.items()
        for other in sorted(graph[module] & child.keys())
        if child[other] != own and ranks[child[other]] >= ranks[own]
    ]


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize(
    ("parent", "order"),
    [("torchnerv", LAYERS), ("torchnerv.compiler", STAGES), ("torchnerv.cli", CLI)],
)
def test_imports_go_one_way(parent, order):
    assert against_the_order(imports_of(PACKAGE), parent, order) == []


def test_no_modules_import_each_other():
    assert cycle_in(imports_of(PACKAGE)) == []


def test_a_backend_knows_no_other_and_no_front_end():
    graph, folder = imports_of(PACKAGE), "torchnerv.compiler.backends"
    names = [path.parent.name for path in PACKAGE.glob("compiler/backends/*/__init__.py")]
    assert against_the_order(graph, folder, [names, ["registry"]]) == []
    imported = (other for module in graph if folder in module for other in graph[module])
    assert [other for other in imported if ".frontend" in other] == []


def test_the_compiler_names_no_layer_and_no_recipe():
    found = [
        f"{file.relative_to(PACKAGE)}: {match[0]}"
        for file in modules_in(PACKAGE / "compiler").values()
        for match in BUILT_ON_THE_COMPILER.finditer(file.read_text("utf-8"))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import toy.high",
        "from . import high",
        "def later():\n    from toy.high import name",
        "if TYPE_CHECKING:\n    from .high import name",
        "importlib.import_module('toy.high')",
    ],
)
def test_each_form_of_import_counts(source, tmp_path):
    (toy := tmp_path / "toy").mkdir()
    for name, text in {"__init__": "", "low": source, "high": "from toy import low"}.items():
        (toy / f"{name}.py").write_text(text)
    graph = imports_of(toy)
    assert against_the_order(graph, "toy", [["low"], ["high"]]) == ["toy.low imports toy.high"]
    assert {*cycle_in(graph)} == {"toy.low", "toy.high"}
