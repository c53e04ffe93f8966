"""Keeps Python's garbage collector from running for a while."""

import gc


class CollectionPaused:
    """A context in which it does not run."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()
