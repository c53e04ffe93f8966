"""A fused loop keeps nothing alive that the original lets go of, even until the next collection."""

import gc
import weakref

import pytest
import torch

from tests.autofuse.cases import always_paying, arguments
from tests.autofuse.test_forms import FORMS
from torchnerv import fuse
from torchnerv.loops.trees import flattened
from torchnerv.utils.garbage import CollectionPaused


@pytest.mark.parametrize("name", FORMS)
def test_the_arguments_and_results_die_with_their_last_reference(name):
    fused = fuse(FORMS[name][0])
    with always_paying():
        fused(*arguments())  # a plan keeps examples of its first tensors
        gc.collect()
        with CollectionPaused():
            given = arguments()
            leaves = [*given, *flattened(fused(*given))[0]]
            references = [weakref.ref(x) for x in leaves if isinstance(x, torch.Tensor)]
            del given, leaves
            assert [own() is None for own in references] == [True] * len(references)
