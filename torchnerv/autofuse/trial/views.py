"""The views that the step of a trial has made, which can be made again of other tensors."""

from collections.abc import Callable, Iterable

from torch import Tensor

from torchnerv.compiler.frontend.recording.events import Event, tensors_in


class Views:
    """Knows the operation that has made each view among some events."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._makers: dict[int, tuple[Event, int]] = {}
        for event in events:
            views = tensors_in(event.result) if event.operator.is_view else ()
            for position, view in enumerate(views):
                if view is not event.args[0]:
                    self._makers[id(view)] = event, position

    def root(self, tensor: Tensor) -> Tensor:
        """Return the tensor of which the step has made this view, or else itself."""
        while maker := self._makers.get(id(tensor)):
            tensor = maker[0].args[0]
        return tensor

    def last_step(self, view: Tensor) -> tuple[Event, Callable[[Tensor], Tensor]] | None:
        """Return the event that has made a view, and a function that does the same to another."""
        if (maker := self._makers.get(id(view))) is None:
            return None
        (operator, (_, *args), kwargs, *_), position = maker
        return maker[0], lambda other: tensors_in(operator.op(other, *args, **kwargs))[position]
