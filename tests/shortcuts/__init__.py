"""Spares the libraries the work that they would repeat in test after test.

No shortcut changes a result, and none touches torchnerv's own code.
"""

import os
from contextlib import suppress
from functools import cache


@cache
def install():
    """Install the shortcuts for those of the libraries that are there."""
    with suppress(ImportError):
        from tests.shortcuts import composition

        composition.install()
    if os.environ.get("TRITON_INTERPRET") == "1":
        with suppress(ImportError):
            from tests.shortcuts import interpreter

            interpreter.install()
