"""Random split steps against the plain loop, and the fuzzer's own parts."""

from collections import Counter
from unittest.mock import patch

from tests.loops.random_splits import Case, check_case, random_case, shrunk
from torchnerv.loops.fusing.split_step import SplitStep


def test_random_steps_agree_in_every_way_of_running():
    ways = Counter()
    for seed in range(17):
        ways.update(check_case(random_case(seed, size=1, most_steps=12)))
    assert min(ways[way] for way in ("fused", "split", "stepped cycle", "broken assumption")) >= 2
    assert ways["fused"] + ways["split"] + ways["stepped cycle"] >= 15


def test_a_fault_is_found_and_shrunk():
    run = SplitStep.run

    def faulty(*arguments):
        state, ys = run(*arguments)
        return state, [y * (1 + 1e-6) for y in ys]

    def fails(case):
        try:
            check_case(case)
        except AssertionError:
            return True
        return False

    case = Case((("fft", 0, 1), ("same", 3, 3)), (("rows", 4),), (("value", 4),), reverse=True)
    assert not fails(case)
    with patch.object(SplitStep, "run", faulty):
        found = shrunk(case, fails)
    assert ([name for name, *_ in found.program], found.reverse) == (["fft"], False)
