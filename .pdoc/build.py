"""Write the HTML reference of the public API into the folder named on the command line.

pdoc's own command would miss the lazy attributes and the methods that a public class inherits from
a base without a page, and would show torch's docstrings as ours. Any warning fails the build.
"""

import importlib
import sys
import warnings
from pathlib import Path

from pdoc import doc, render

MODULES = (
    "torchnerv",
    "torchnerv.nn",
    "torchnerv.nn.functional",
    "torchnerv.data",
    "torchnerv.tasks",
    "torchnerv.models",
    "torchnerv.serialization",
    "torchnerv.errors",
)


def is_ours(module_name: str) -> bool:
    """Return whether a module belongs to torchnerv."""
    return module_name.partition(".")[0] == "torchnerv"


def select_members(cls: doc.Class) -> None:
    """List the documented members from torchnerv's own classes, inherited ones included."""
    bases = [base for base in cls.obj.__mro__ if is_ours(base.__module__)]
    members = []
    for name, member in cls.members.items():
        definitions = [vars(base)[name] for base in bases if name in vars(base)]
        if not any(getattr(definition, "__doc__", None) for definition in definitions):
            member.docstring = ""  # else it is that of torch or Lightning
        if definitions and (member.docstring or name in ("__init__", "forward")):
            members.append(member)
    cls.own_members = members
    cls.members = {member.name: member for member in members}  # no links to the others


def documented(name: str) -> doc.Module:
    """Import a module and its lazy attributes, and return what its page shows."""
    module = importlib.import_module(name)
    for attribute in getattr(module, "__all__", ()):
        setattr(module, attribute, getattr(module, attribute))
    if name == "torchnerv.nn":  # its aliases of the models are on the page of `torchnerv.models`
        models = importlib.import_module("torchnerv.models").__all__
        module.__all__ = [attribute for attribute in module.__all__ if attribute not in models]
    page = doc.Module(module)
    for member in page.members.values():
        if isinstance(member, doc.Class):
            select_members(member)
    return page


def main(folder: Path) -> None:
    """Write a page for each module, the index and the search table."""
    warnings.filterwarnings("error", module="pdoc")
    render.configure(docformat="google")
    pages = {name: documented(name) for name in MODULES}
    files = {"index.html": render.html_index(pages), "search.js": render.search_index(pages)}
    for name, page in pages.items():
        files[f"{name.replace('.', '/')}.html"] = render.html_module(page, pages)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
