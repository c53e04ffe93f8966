"""Makes Numba keep a function's machine code in `cache_files`.

Numba's own cache has one setting for the whole process, and runs whatever its files hold. It has
no public way to give one function another cache, so all our uses of its internals are here.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

from torchnerv.compiler.backends.cpu.primitives import cache_files


class _Serializer(CompileResultCacheImpl):
    """Converts compiled functions to and from plain values, without looking for a folder."""

    def __init__(self) -> None:
        pass


class _Cache(NullCache):
    """Keeps one file for each signature of a function, named by all that its code depends on."""

    def __init__(self, function: Callable[..., Any], fingerprint: str) -> None:
        self._function, self._fingerprint = function, fingerprint

    def _file_name(self, signature: Any, context: Any) -> str:
        function = self._function
        key = (
            (function.__module__, function.__qualname__, function.__code__.co_code),
            (self._fingerprint, str(signature), context.codegen().magic_tuple()),
            (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag),
        )
        return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if (contents := cache_files.read(self._file_name(signature, context))) is None:
            return None
        return _Serializer().rebuild(context, pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses hold only in this process
            name = self._file_name(signature, result.target_context)
            cache_files.write(name, dumps(_Serializer().reduce(result)))


def cached_cfunc(
    function: Callable[..., Any], signature: Any, fingerprint: str, **options: Any
) -> Any:
    """Return what `numba.cfunc` would, loaded from the cache if it is there.

    Args:
        fingerprint: Text that changes whenever the source or the constants behind `function` do.
    """
    code: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
    code._cache = _Cache(function, fingerprint)
    code.compile()
    return code


def cached_njit(fingerprint: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit(cache=True)`. `fingerprint` is as for `cached_cfunc`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(function)
        dispatcher._cache = _Cache(function, fingerprint)
        return dispatcher

    return decorate
