"""Compares a function that has loops with its fused form."""

import math
import random
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from torchnerv import fuse, fusion_report
from torchnerv.autofuse.auto import rationing, worth
from torchnerv.errors import FusionWarning
from torchnerv.loops.trees import flattened

STEPS, ROWS, WIDTH = 20, 2, 3


@contextmanager
def always_paying():
    """Within it, "auto" fuses all that it can, and says nothing if that is nothing."""
    with (
        patch.object(worth, "fewest_steps", lambda *_: 2),
        patch.object(rationing, "FREE_SIZES", math.inf),
        patch.object(worth, "is_passed_over", lambda *_: False),
        warnings.catch_warnings(action="ignore", category=FusionWarning),
    ):
        yield


def arguments(dtype=torch.float64, steps=STEPS):
    """A sequence `[steps, ROWS, WIDTH]` and a weight `[WIDTH]`, the same at each call."""
    generator = torch.Generator().manual_seed(1)
    shapes = (steps, ROWS, WIDTH), (WIDTH,)
    return [torch.randn(own, generator=generator, dtype=dtype).requires_grad_() for own in shapes]


def outcome(function, given):
    """The results, which of them are one object, every gradient, and the next random numbers."""
    random.seed(0)
    np.random.seed(0)
    leaves, structure = flattened(function(*given))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    firsts = [next(k for k, other in enumerate(tensors) if other is x) for x in tensors]
    scored = [x for x in tensors if x.requires_grad]
    cotangents = [x.detach().cos() for x in scored]
    gradients = scored and torch.autograd.grad(scored, given, cotangents, allow_unused=True)
    others = [x for x in leaves if not isinstance(x, torch.Tensor)]
    facts = structure, firsts, others, [*map(type, others)], [x.requires_grad for x in tensors]
    return [*tensors, *gradients], (*facts, random.random(), np.random.rand())


def check(function, verdicts="fused", dtypes=(torch.float64, torch.float32), steps=STEPS):
    """Compare `function(x, w)` at a first and a later call, and return the report.

    Args:
        verdicts: The first word of each line of that report, or None if any will do.
    """
    fused = fuse(function)
    for dtype in dtypes:
        expected, facts = outcome(function, arguments(dtype, steps))
        for _ in range(2):
            with always_paying():
                found, found_facts = outcome(fused, arguments(dtype, steps))
            tolerance = {"rtol": 1e-10, "atol": 1e-10} if dtype == torch.float64 else {}
            torch.testing.assert_close(found, expected, **tolerance)
            assert found_facts == facts
            report = fusion_report(fused)
            found_verdicts = [line.split()[0] for line in report.splitlines()]
            assert verdicts is None or found_verdicts == verdicts.split(), report
    return report
