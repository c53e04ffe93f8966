"""What a workload is, and the table of all of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


def mean_square(output: Tensor) -> Tensor:
    return output.square().mean()


class Case(NamedTuple):
    """A model with one batch of data, both in torch's default dtype."""

    model: nn.Module
    run: Callable[[Any], Tensor]  # calls the model, or its fused twin, on the batch
    loss: Callable[[Tensor], Tensor] = mean_square


Make = Callable[[], Case]


class Workload(NamedTuple):
    field: str
    package: str  # its name on PyPI
    model: str  # with the sizes of the batch
    make: Make


WORKLOADS: dict[str, Workload] = {}


def workload(field: str, package: str, model: str) -> Callable[[Make], Make]:
    """Enter a function that makes a case into the table, under the function's name."""

    def enter(make: Make) -> Make:
        WORKLOADS[make.__name__] = Workload(field, package, model, make)
        return make

    return enter
