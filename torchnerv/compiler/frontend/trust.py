"""Says which code of other packages a step may run without being watched line by line."""

import sys
from enum import Enum, auto
from functools import lru_cache


def words(text: str) -> frozenset[str]:
    """Return the names in a text that lists them."""
    return frozenset(text.split())


TRUSTED = {"torch", "torchnerv", "numpy"}
"""The packages whose Python changes only tensors, and the objects that it is given."""

_WITH_EFFECTS = tuple(
    words(
        """torch.serialization torch.hub torch.optim torch.utils.tensorboard torch.utils.data
        torch.distributed.distributed_c10d torchnerv.data torchnerv.tasks numpy.lib._npyio_impl
        numpy.lib.npyio"""
    )
)
_PURE_EXTENSIONS = TRUSTED | words(
    """builtins pybind11_builtins types math cmath itertools operator _operator functools _functools
    collections _collections _abc _bisect _heapq _struct re _sre _string weakref _weakref typing
    _typing _contextvars _random _warnings array _thread"""
)
_IMPURE_BUILTINS = words(
    """print input open breakpoint exec eval globals __import__ start_new_thread start_new
    start_joinable_thread interrupt_main tofile dump ranf sample"""
)
SEEDING = words(
    """manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all set_state
    graphsafe_set_state set_offset"""
)
"""The functions and methods that set the state of a random generator."""


def seeding(name: str) -> tuple[str, str]:
    """Return what a step does that calls one of those, and the cure."""
    return f"sets the state of a generator ({name})", "Draw the numbers once, before the loop"


def unseen(name: str) -> tuple[str, str]:
    """Return what a step does that uses compiled code which is not known, and the cure."""
    return f"uses {name}, whose state changes unseen", "Use it outside the loop"


class Origin(Enum):
    """Where a function's code comes from.

    Attributes:
        USER: It is watched.
        STANDARD: It is in the standard library, and is watched where watched code calls it.
        TRUSTED: It changes only tensors, and the attributes of the objects that it is given.
        RANDOM: It is trusted, but for the functions that are `SEEDING`.
        HINTS: It makes type hints such as `List[Tensor]`, and changes only its own caches.
        IMPORT: It loads a module, which happens only once and is left to run as it is.
    """

    USER = auto()
    STANDARD = auto()
    TRUSTED = auto()
    RANDOM = auto()
    HINTS = auto()
    IMPORT = auto()


@lru_cache(maxsize=4096)
def origin_of(module: str | None) -> Origin:
    """Return the origin of the code in the module of that name."""
    package = (name := str(module)).partition(".")[0]
    if package in TRUSTED and not name.startswith(_WITH_EFFECTS):
        is_random = package == "torch" and name.endswith((".random", ".mps"))
        return Origin.RANDOM if is_random else Origin.TRUSTED
    if package.startswith("namedtuple_"):
        return Origin.TRUSTED
    if package == "typing":
        return Origin.HINTS
    if name in ("importlib._bootstrap", "_frozen_importlib"):
        return Origin.IMPORT
    is_standard = package in sys.stdlib_module_names or package == "typing_extensions"
    return Origin.STANDARD if is_standard else Origin.USER


@lru_cache(maxsize=4096)
def is_trusted(module: str | None) -> bool:
    return origin_of(module) in (Origin.TRUSTED, Origin.RANDOM)


@lru_cache(maxsize=4096)
def is_pure(module: str | None, name: str) -> bool:
    """Whether a compiled function or class does nothing that its arguments would not show.

    Args:
        module: None for a method, whose object is judged apart.
    """
    package = str(module or "builtins").partition(".")[0]
    if package == "sys":
        return name in ("exc_info", "exception")  # which context managers ask for
    return package in _PURE_EXTENSIONS and name not in _IMPURE_BUILTINS
