"""Watches a loss of the user's own for the two mistakes with axes that torch lets pass."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv.serialization.torch_losses import FUNCTIONS
from torchnerv.utils.trees import tensors_of

_OF_PAIRS = {"add", "sub", "subtract", "rsub", "mul", "multiply", "div", "truediv", "rdiv"}
_OF_PAIRS |= {"atan2", "hypot", "lerp", "logaddexp", "pow", "special_xlog1py", "xlogy"}
_OF_PAIRS |= {"eq", "ge", "gt", "le", "lt", "max", "maximum", "min", "minimum", "ne", "where"}
_OF_PAIRS |= {"broadcast_tensors", "gaussian_nll_loss"}  # as `torch.distributions` begins
_OF_PAIRS |= FUNCTIONS.keys() - {"cross_entropy", "multi_margin_loss", "nll_loss"}

# For operations that mix the entries along an axis: the place of `dim` among their positional
# arguments, and its default.
_AXIS_ARGUMENTS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("gather", "log_softmax", "logsumexp", "softmax", "sum"), (1, None)),
    **dict.fromkeys(("amax", "argmax", "cumsum", "max", "prod", "std", "var"), (1, None)),
    **dict.fromkeys(("chunk", "linalg_norm", "linalg_vector_norm", "norm", "split"), (2, None)),
    **dict.fromkeys(("cosine_similarity", "normalize"), (2, 1)),
}


class Broadcast(Exception):
    """The loss pairs outputs with targets that lack their last axis of one, or the reverse."""


class NeedsRows(Exception):
    """The loss takes axis 1 of `[T, B, ...]`, which is the batch, for the features."""


def _mixes_axis_one(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in ("cross_entropy", "nll_loss"):
        return True
    if name not in _AXIS_ARGUMENTS:
        return False
    place, default = _AXIS_ARGUMENTS[name]
    axis = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", default))
    return type(axis) is int and axis == 1


class AxisWatch(TorchFunctionMode):
    """Raises `Broadcast` or `NeedsRows` from the operation that makes the mistake.

    It follows the call that really runs, so the loss is never tried on made-up inputs.

    Args:
        outputs, targets: What the loss is about to be called with.
        time_major: Whether the outputs are known to be `[T, B, ...]`.
    """

    def __init__(self, outputs: Tensor, targets: Tensor, time_major: bool) -> None:
        super().__init__()
        self._alive = [outputs, targets]  # so that no id is used twice
        self._sources: dict[int, set[str]] = {}
        if outputs.shape != targets.shape:  # or else to pair all with all is the loss's intent
            self._sources = {id(outputs): {"outputs"}, id(targets): {"targets"}}
        # Those with the axes of the outputs. Among axes of one entry, a transposition cannot show.
        clear = outputs.dim() > 2 and len(outputs) > 1 and outputs.shape[1:].numel() > 1
        self._in_lanes = {id(outputs)} if time_major and clear else set()
        self._lanes = range(outputs.shape[1] if self._in_lanes else 0)
        self._picked = set[int]()  # the lanes that were indexed, as by `outputs[:, 0]`

    def require_all_lanes(self) -> None:
        """Call this after the loss. One that picks lanes, but not all, has meant features."""
        if 0 < len(self._picked) < len(self._lanes):
            raise NeedsRows("it indexes the axis B as if that were the features")

    def _note_picked(self, index: Any) -> None:
        if not (type(index) is tuple and len(index) > 1 and isinstance(index[0], slice)):
            return
        if isinstance(index[1], slice):
            if len(lanes := self._lanes[index[1]]) < len(self._lanes):
                self._picked.update(lanes)
        elif type(index[1]) is int:
            self._picked.add(self._lanes[index[1]])

    def _broadcasts(self, first: Tensor, second: Tensor) -> bool:
        sources = [self._sources.get(id(tensor)) for tensor in (first, second)]
        apart = {"outputs"} in sources and {"targets"} in sources
        return apart and differ_by_one_axis(first, second)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        given = tensors_of([args, kwargs])
        if name in _OF_PAIRS and any(self._broadcasts(*pair) for pair in combinations(given, 2)):
            raise Broadcast
        in_lanes = [tensor for tensor in given if id(tensor) in self._in_lanes]
        if in_lanes and _mixes_axis_one(name, args, kwargs):
            raise NeedsRows(f"its {name} takes the axis B for the features")
        result = func(*args, **kwargs)
        if name == "getitem" and id(args[0]) in self._in_lanes:
            self._note_picked(args[1])
        sources = set[str]().union(*(self._sources.get(id(tensor), ()) for tensor in given))
        for tensor in tensors_of(result):
            self._alive.append(tensor)
            self._sources[id(tensor)] = sources
            if any((tensor.shape, tensor.stride()) == (x.shape, x.stride()) for x in in_lanes):
                self._in_lanes.add(id(tensor))
        return result


def differ_by_one_axis(first: Tensor, second: Tensor) -> bool:
    """Whether the shapes are like `[N, 1]` and `[N]`, which torch broadcasts to `[N, N]`."""
    short, long = sorted((first.shape, second.shape), key=len)
    return len(short) > 0 and long == (*short, 1)
