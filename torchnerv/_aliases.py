"""The names that stored checkpoints and pickles have for classes that live elsewhere.

A class that can occur in a stored file gets a row here when it moves.
"""

import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

_IN_CONFIGS = {
    "torchnerv.nn.CharRNN": "torchnerv.models.CharRNN",
    "torchnerv.nn.ConvNet": "torchnerv.models.ConvNet",
    "torchnerv.nn.GoNet": "torchnerv.models.GoNet",
    "torchnerv.nn.SpeechDNN": "torchnerv.models.SpeechDNN",
}

_PICKLED = {
    "torchnerv.image_facts.ImageFacts": "torchnerv.serialization.metadata.ImageFacts",
    "torchnerv.nn.char_rnn.CharRNN": "torchnerv.models.char_rnn.CharRNN",
    "torchnerv.nn.conv_net.ConvNet": "torchnerv.models.conv_net.ConvNet",
    "torchnerv.nn.go_net.GoNet": "torchnerv.models.go_net.GoNet",
    "torchnerv.nn.speech_dnn.SpeechDNN": "torchnerv.models.speech_dnn.SpeechDNN",
    "torchnerv.ops.gru.call.Flat": "torchnerv.ops.rnn.call.Flat",
    "torchnerv.ops.packed.reference.Window": "torchnerv.ops.binary.reference.Window",
    "torchnerv.speech_facts.SpeechFacts": "torchnerv.serialization.metadata.SpeechFacts",
    "torchnerv.vocabulary.Vocabulary": "torchnerv.models.vocabulary.Vocabulary",
}

_DISCARDED = "fusion.Fusion", "schedule.Part", "schedule.Product", "schedule.Stage", "schedule.Step"
_PICKLED |= {
    f"torchnerv.nn.network.{path}": "torchnerv.nn.network.pickling.Discarded" for path in _DISCARDED
}

MOVED = _IN_CONFIGS | _PICKLED


def current_path(path: str) -> str:
    """Return the dotted path of a class, given any path that a stored file has for it."""
    return MOVED.get(path, path)


def current_backend(name: str) -> str:
    """Return the backend that serves a recurrent layer which was stored with this one."""
    return "triton" if name == "triton_tiled" else name


def moved_class(module: str, name: str) -> Any:
    """Import and return the class that stored files call `module.name`."""
    if (path := MOVED.get(f"{module}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(path)


def register_pickled_modules() -> None:
    """Let plain `pickle` find those classes, by an empty module for each one that pickles name."""
    for path in _PICKLED:
        name = path.rpartition(".")[0]
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None))
        vars(module)["__getattr__"] = partial(moved_class, name)
