"""These tests are of kernels, so no step of theirs may hand its work to torch by being split."""

import pytest

from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.fusing import plans, record
from torchnerv.utils.recent import Recent

_KNOWN = Recent(256)


def _no_parts(planner):
    whole = planner.kernel()
    return whole if isinstance(whole, Unsupported) else Unsupported("is not to be split")


@pytest.fixture(autouse=True)
def never_split(monkeypatch):
    monkeypatch.setattr(plans._Planner, "parts", _no_parts)
    monkeypatch.setattr(record, "_KNOWN", _KNOWN)
