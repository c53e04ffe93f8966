"""Random Python loops against their originals, and the fuzzer's own parts."""

from unittest.mock import patch

import torch

from tests.autofuse.comparing import CALLS, DifferenceError, check_program, fusing_everything
from tests.autofuse.random_programs import random_program, shrunk, source_of
from torchnerv.autofuse.trial.aliases import Aliases


def test_random_programs_agree_and_most_of_them_fuse(tmp_path):
    fused = 0
    with fusing_everything():
        for seed in range(48):
            dtype = torch.float32 if seed % 3 == 2 else torch.float64
            records = check_program(random_program(seed), tmp_path, [dtype])
            fused += any(record.fused_steps for record in records)
    assert fused >= 24


def test_a_fault_is_found_and_shrunk(tmp_path):
    def fails(source):
        try:
            check_program(source, tmp_path, [torch.float64], CALLS[:1])
        except DifferenceError:
            return True
        return False

    body = "old = new", "y = x[t] + 1", "new = x[t] * 2", "h = (h + new).sin()"
    source = source_of(
        f"n, h, new = len(x), z, z\nfor t in range(n): {'; '.join(body)}\nreturn variables()"
    )
    with fusing_everything():
        assert not fails(source)
        with patch.object(Aliases, "tail", lambda _: 1):
            found = shrunk(source, fails)
    assert [line in found for line in body] == [True, False, True, True]
