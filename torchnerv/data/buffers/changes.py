"""Whether a reader would give other rows than it gave before, so that rows can stay resident."""

import inspect
import pickle
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.tensors import version

CHECKSUMMED = 2**28  # bytes. Of more, evenly spaced rows are.

_SAMPLED_ROWS, _SAMPLED_BLOCKS = 16, 8
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def crc(value: np.ndarray | Tensor, total: int = 0) -> int:
    """Return the checksum of an array's bytes, going on from `total`."""
    if isinstance(value, Tensor):  # by a copy, since `numpy()` would expose its memory for good
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = copy.view(-1).view(torch.uint8).numpy()
    if value.dtype.hasobject or not value.flags.c_contiguous:
        return zlib.crc32(value.tobytes(), total)
    return zlib.crc32(value.reshape(-1).view(np.uint8).data, total)


def _sample(value: np.ndarray | Tensor) -> np.ndarray | Tensor:
    return value[:: len(value) // _SAMPLED_ROWS + 1]


def _counts_writes(value: Any) -> bool:
    """Whether it is a tensor whose version tells of writes. NumPy's writes to one would not count.

    Memory that NumPy or another process shares is the kind that torch cannot resize.
    """
    if not isinstance(value, Tensor) or value.is_inference() or value.layout != torch.strided:
        return False
    return not value.is_cpu or value.untyped_storage().resizable()


def writes_to(blocks: Sequence[Mapping[str, Any]]) -> list[int] | None:
    """Return numbers that change with each write to a list's blocks, or None if there are none."""
    if not all(isinstance(b, dict) and all(map(_counts_writes, b.values())) for b in blocks):
        return None
    values = [value for block in blocks for value in block.values()]
    some = [v for block in blocks[:: len(blocks) // _SAMPLED_BLOCKS + 1] for v in block.values()]
    samples = [crc(_sample(v)) for v in some if v.is_cpu]  # a write through `.data` is not counted
    return [*map(version, values), *(value.data_ptr() for value in values), *samples]


def _generator_state(value: Any) -> bytes | None:
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.SystemRandom):
        return value.randbytes(8)
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return pickle.dumps(value)
    return None


def _global_generators() -> list[bytes | None]:
    states = random.getstate(), np.random.get_state()
    return [pickle.dumps(states), _generator_state(torch.default_generator)]


class _Digest(pickle.Pickler):
    """A checksum of all that a value holds, with the states of the random generators among it.

    Only the walk is pickle's: no object's own way of pickling runs, and nothing could be loaded.
    Functions and classes count by their identity, and are listed in `code`.
    """

    def __init__(self, value: Any) -> None:
        self.total, self.generators = 0, list[bytes]()
        self.code: dict[int, Any] = {}
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self.dump(value)

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(data, self.total)

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, (), self._contents(value))

    def _contents(self, value: Any) -> Any:
        if (state := _generator_state(value)) is not None:
            self.generators.append(state)
            return None
        if isinstance(value, Tensor) and _counts_writes(value):
            return value.data_ptr(), version(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject:
            return value.tolist()
        if isinstance(value, np.ndarray | np.generic) or (
            isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
        ):
            rows: Any = value if value.ndim else value.reshape(1)
            return tuple(value.shape), crc(rows[:: rows.nbytes // CHECKSUMMED + 1])
        code = value.__func__ if isinstance(value, MethodType) else value
        code = code if isinstance(code, type | FunctionType) else type(code)
        self.code[id(code)] = code
        if isinstance(value, type | ModuleType | FunctionType | MethodType):
            return id(value)
        items: Any = id(value)
        if isinstance(value, list | tuple | deque | dict):
            items = list(value.items() if isinstance(value, dict) else value)
        return items, getattr(value, "__dict__", None)


def _is_the_users(code: type | FunctionType) -> bool:
    """Whether it is from the user's program. What a library keeps for itself is not their data."""
    module = code.__module__ or ""
    if module.partition(".")[0] in ("torchnerv", *sys.builtin_module_names):
        return False
    return not str(getattr(sys.modules.get(module), "__file__", "")).startswith(_INSTALLED)


def _variables_of(code: type | FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a class's attributes and bases, or the outer names that a function uses."""
    if isinstance(code, type):
        yield "__bases__", code.__bases__
        for name, value in vars(code).items():
            wrapped = value.fget if isinstance(value, property) else value
            wrapped = value.__func__ if isinstance(value, classmethod | staticmethod) else wrapped
            if isinstance(wrapped, FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, wrapped
        return
    bodies = [code.__code__]
    for body in bodies:  # comprehensions and inner functions have names of their own
        bodies += filter(inspect.iscode, body.co_consts)
        yield from ((n, code.__globals__[n]) for n in body.co_names if n in code.__globals__)
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


class _State(NamedTuple):
    """A checksum for each of a reader's variables, and the states of the generators in reach."""

    variables: dict[Hashable, int]
    generators: list[bytes | None]

    @classmethod
    def of(cls, reader: Any) -> "_State":
        """Its variables are its attributes, and those of the user's code that it can reach."""
        values: dict[Hashable, Any] = dict(getattr(reader, "__dict__", {}))
        if isinstance(reader, list | tuple | deque):
            values[None] = list(reader)
        waiting = [*values.items(), ("__class__", type(reader))]
        totals: dict[Hashable, int] = {}
        generators, seen, digests = _global_generators(), set[int](), dict[int, _Digest]()
        for name, value in waiting:
            if value is reader or type(value) is int:
                totals[name] = 0 if value is reader else value
                continue
            if id(value) not in digests:
                digests[id(value)] = _Digest(value)
            digest = digests[id(value)]
            totals[name] = digest.total
            generators += digest.generators
            for place, code in digest.code.items():
                if place not in seen and (code is type(reader) or _is_the_users(code)):
                    waiting += [((place, key), found) for key, found in _variables_of(code)]
                seen.add(place)
        return cls(totals, generators)

    def is_one_pass_after(self, before: "_State") -> bool:
        """Whether a variable has risen by one, as a count of epochs does."""
        return any(before.variables.get(name) == n - 1 for name, n in self.variables.items())


class Part(NamedTuple):
    """A block that was read, or with `rows` a part of one."""

    number: int
    rows: tuple[int, int] | None = None


class Watch:
    """Finds out whether a reader with code of its own gives the same rows in every epoch.

    It is taken to do so once two readings in a row were alike, of which the second drew no random
    number. That holds until one of its variables changes, or a part that is read again differs.
    A stream that counts its passes is always read, since its rows may follow from that count.

    Args:
        owner: The object whose variables the rows come from.
        first_row: Whether the part that is read again is only a block's first row.
    """

    def __init__(self, owner: Any, first_row: bool) -> None:
        self._owner, self._first_row = owner, first_row
        self._varies = False  # it gave other rows for no visible cause, and may do so at any time
        self._earlier: dict[Part, tuple[int, int]] = {}  # the checksums of all rows, and of a few
        self._reads: dict[Part, tuple[int, int]] | None = None
        self._before: _State | None = None
        self._variables: dict[Hashable, int] | None = None  # those that reading does not change
        self._probes = 0

    def _state(self) -> _State | None:
        try:
            return _State.of(self._owner)
        except Exception:  # any object may refuse a look, and to read it again is always right
            self._varies = True
            return None

    def _few(self, fields: Mapping[str, Any]) -> int:
        return hash(tuple(crc(v[:1] if self._first_row else _sample(v)) for v in fields.values()))

    def begin(self) -> None:
        """Note what is read from here on."""
        self._variables = None
        self._before = self._state() if self._earlier and not self._varies else None
        self._reads = None if self._varies else {}

    def note(self, part: Part, fields: Mapping[str, Any]) -> None:
        if (reads := self._reads) is None:
            return
        if any(isinstance(value, Tensor) and not value.is_cpu for value in fields.values()):
            self._varies = True  # a look at its values would wait for the device
        else:
            reads[part] = hash(tuple(map(crc, fields.values()))), self._few(fields)

    def end(self, whole: bool) -> None:
        """End a reading, which was of all the rank's rows if it is `whole`."""
        reads, before, self._reads, self._before = self._reads or {}, self._before, None, None
        earlier, self._earlier = self._earlier, reads if whole else {}
        if not whole or before is None or self._varies:
            return
        if not reads.items() <= earlier.items():
            self._varies = True
        elif (after := self._state()) is not None and after.generators == before.generators:
            is_stream = not (self._first_row or isinstance(self._owner, Sequence))
            if not (is_stream and after.is_one_pass_after(before)):
                self._variables = dict(after.variables.items() & before.variables.items())

    def next_probe(self, indexed: bool) -> Part | None:
        """Return the part to read again, or None if the reader is to be read in full."""
        if self._variables is None or (state := self._state()) is None:
            return None
        if not self._variables.items() <= state.variables.items():
            self._earlier = {}
            return None
        self._before, self._probes, parts = state, self._probes + 1, list(self._earlier)
        return parts[self._probes * 7919 % len(parts) if indexed else 0] if parts else None

    def confirms(self, part: Part, fields: Mapping[str, Any]) -> bool:
        """Whether the part that `next_probe` named is what it was, and took no random number."""
        assert self._before is not None
        drawn = _global_generators()
        self._varies = self._few(fields) != self._earlier[part][1]
        return not self._varies and drawn == self._before.generators[: len(drawn)]
