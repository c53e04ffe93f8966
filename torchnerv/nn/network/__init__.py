"""Recurrent networks as graphs.

- `graph`, `layers`: who reads whom, and the modules by name
- `probe`, `kept_state`: the trial that shows what each layer takes, gives and keeps
- `module`, `call`: `Network` itself, and one checked call of it
- `reference`: the definition
- `step`: the function that runs layers on one step's rows, with `nodes` for how it calls them
- `passes`: cuts the graph where whole sequences are needed, which `values` holds in between
- `loop`, `stream`: hand the step to `scan`, or call it on a single frame
- `describe`, `pickling`: text for people, and storage
"""

from torchnerv.nn.network.module import Network

__all__ = ["Network"]
