"""Recurrent networks as graphs.

`graph` parses the connections and finds the cycles, and `probe` learns what each layer takes and
gives. `reference` is the definition. `schedule` rewrites the graph for `stepped`, which runs it on
the real frames that a `timeline` packs, with `cycle` for its loops. `describe` shows it to people,
and `pickling` stores it.
"""

from torchnerv.nn.network.module import Network

__all__ = ["Network"]
