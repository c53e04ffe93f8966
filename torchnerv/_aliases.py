"""Old import paths, which programs, configurations and pickles of earlier releases still use.

An old module is the very same object as the new one, so classes and module state are shared.
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    # Modules
    "torchnerv.atomic": "torchnerv.utils.atomic",
    "torchnerv.cache": "torchnerv.utils.cache",
    "torchnerv.checkpoint": "torchnerv.serialization.checkpoint",
    "torchnerv.exported": "torchnerv.serialization.safetensors",
    "torchnerv.extras": "torchnerv.utils.extras",
    "torchnerv.go_points": "torchnerv.models.go_points",
    "torchnerv.image_facts": "torchnerv.serialization.metadata",
    "torchnerv.nn.arguments": "torchnerv.utils.arguments",
    "torchnerv.nn.char_rnn": "torchnerv.models.char_rnn",
    "torchnerv.nn.conv_net": "torchnerv.models.conv_net",
    "torchnerv.nn.go_net": "torchnerv.models.go_net",
    "torchnerv.nn.speech_dnn": "torchnerv.models.speech_dnn",
    "torchnerv.onnx_export": "torchnerv.serialization.onnx",
    "torchnerv.sampling": "torchnerv.models.sampling",
    "torchnerv.specs": "torchnerv.serialization.specs",
    "torchnerv.speech_facts": "torchnerv.serialization.metadata",
    "torchnerv.spreadsheet": "torchnerv.utils.spreadsheet",
    "torchnerv.vocabulary": "torchnerv.models.vocabulary",
    # Names within a module, which takes its `__getattr__` from `moved_from`
    "torchnerv.nn:CharRNN": "torchnerv.models:CharRNN",
    "torchnerv.nn:ConvNet": "torchnerv.models:ConvNet",
    "torchnerv.nn:GoNet": "torchnerv.models:GoNet",
    "torchnerv.nn:SpeechDNN": "torchnerv.models:SpeechDNN",
    "torchnerv.ops.library:constant_when_compiled": "torchnerv._compat:constant_when_compiled",
    "torchnerv.ops.library:transforms_active": "torchnerv._compat:transforms_active",
    "torchnerv.ops.library:uncached_weights": "torchnerv._compat:uncached_weights",
    "torchnerv.ops.library:Function": "torchnerv._compat:Function",
}


def current_path(path: str) -> str:
    """Return today's dotted path for a class or function, given any path that it has had."""
    module, _, name = path.rpartition(".")
    moved = MOVED.get(f"{module}:{name}") or (module in MOVED and f"{MOVED[module]}:{name}")
    return moved.replace(":", ".") if moved else path


def moved_from(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a module, which finds the names and submodules that left it."""

    def find(name: str) -> Any:
        if path := MOVED.get(f"{module}:{name}") or MOVED.get(f"{module}.{name}"):
            return pkgutil.resolve_name(path)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Importer:
    """Answers the import of an old module with the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make the placeholder that `exec_module` replaces."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(MOVED[placeholder.__name__])


sys.meta_path.insert(0, _Importer())  # else a moved package's modules would be found in it anew
