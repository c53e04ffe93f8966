"""A pickled `Network`: its definition and its layers, with none of this package's inner classes.

The graph and its passes are derived anew when it is loaded. What trying the layers has shown is
stored beside the definition, as plain values. A second try would be seen by their hooks, and a
layer that keeps state may by then refuse it.
"""

from typing import Any, Self

from torchnerv.nn.network.graph import Graph, Port
from torchnerv.nn.network.kept_state import Habit
from torchnerv.nn.network.layers import Layers, flagged_in_place
from torchnerv.nn.network.probe import Row, Traits, habits_of, runs_own_code

Attributes = dict[str, Any]


def _definition(attributes: Attributes) -> dict[str, Any]:
    graph: Graph = attributes["graph"]
    return {
        "inputs": {name: tuple(row) for name, row in attributes["_inputs"].items()},
        "connections": {name: [e.text for e in edges] for name, edges in graph.arguments.items()},
        "outputs": [edge.text for edge in graph.outputs],
        "sizes": {tuple(port): tuple(row) for port, row in attributes["_sizes"].items()},
    }


def to_state(attributes: Attributes, traits: Traits | None) -> Attributes:
    """Return what to pickle, given a network's attributes and the traits of its current layers."""
    derived = "graph", "_inputs", "_sizes", "_analysis"
    state = {name: value for name, value in attributes.items() if name not in derived}
    children = state["_modules"]
    state["_modules"] = children | {"layers": children["layers"].__getstate__()}
    state["_definition"] = _definition(attributes) | {"traits": traits and traits.facts()}
    return state


class Discarded:
    """Takes the place of each class of which a stored network has instances that are not read."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)


def _from_analysis(state: Attributes) -> Attributes:
    """Convert a pickle that holds the analysis itself. Of that, only the traits are read."""
    analysis, layers = state["_analysis"], state["_modules"]["layers"]
    converted = to_state(state, None)
    is_current = analysis and _is_loaded(layers) and analysis.modules == layers.modules_within()
    if is_current and analysis.in_place == [*map(flagged_in_place, analysis.modules)]:
        converted["_definition"]["traits"] = vars(analysis.traits)
    return converted


def _habits(graph: Graph, layers: Layers, facts: dict[str, Any]) -> dict[str, Any]:
    """Examine the layers of a pickle that has no habits. One that fails holds other rows' state."""
    found = {}
    for name, edges in graph.arguments.items():
        if runs_own_code(layers[name]):
            state = facts.get("stateful", {name: "an attribute"}).get(name)
            rows = [Row(*facts["rows"][edge.port]) for edge in edges]
            found[name] = habits_of(layers[name], rows, Habit(state, bool(state)))
    return found


def _is_loaded(layers: Layers) -> bool:
    """Whether all modules are there and have their attributes.

    Where one refers to its network, the network may be loaded before it or before the others.
    """
    try:
        return all(vars(module) for name in layers for module in layers[name].modules())
    except KeyError:
        return False


def from_state(state: Attributes) -> tuple[Attributes, Traits | None]:
    """Return the arguments of `to_state`, given its result."""
    attributes = dict(state if "_definition" in state else _from_analysis(state))
    definition, children = attributes.pop("_definition"), attributes["_modules"]
    layers = Layers.__new__(Layers)
    layers.__setstate__(children["layers"])
    inputs, traits = definition["inputs"], definition["traits"]
    attributes |= {
        "_modules": children | {"layers": layers},
        "graph": Graph(inputs, layers, definition["connections"], definition["outputs"]),
        "_inputs": {name: Row(*row) for name, row in inputs.items()},
        "_sizes": {Port(*port): Row(*row) for port, row in definition["sizes"].items()},
        "_analysis": None,
    }
    if not (traits and _is_loaded(layers)):
        return attributes, None
    if "habits" not in traits:
        traits = traits | {"habits": _habits(attributes["graph"], layers, traits)}
    return attributes, Traits.from_facts(traits)
