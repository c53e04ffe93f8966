"""Loops whose Python reads numbers from tensors. Each takes `x` of `[T, B, width]` and a weight."""

import math

import pytest
import torch

from tests.autofuse.cases import always_paying, arguments, check
from torchnerv import fuse, fusion_report


def cell(h, x, w):
    return (h * w + x).tanh()


def as_tensors(*numbers):
    """Floats are compared up to rounding, and their types exactly."""
    return torch.tensor(numbers), str({*map(type, numbers)})


def summed_and_logged(x, w):
    h, total, best, log = x[0], 0, -math.inf, []
    for t, frame in enumerate(x):
        h = cell(h, frame, w)
        total += 0.9**t * h.sum().item() / 3
        best = max(best, float(h.detach().max()))
        log.append({"step": t, "size": math.sqrt(h.square().mean().item())})
    return h, as_tensors(total, best, *(own["size"] for own in log)), [own["step"] for own in log]


def counted(x, w):
    h, right, signs = x[0], 0, []
    for frame in x:
        h = cell(h, frame, w)
        right += (h > 0).sum().item()
        signs.append(h[0, 0].item() > 0)
    return h, right, signs


def compared_to_end(x, w):
    h, spent = x[0], x.new_zeros(1)
    for frame in x:
        h = cell(h, frame, w)
        spent = spent + 1 + h.mean().abs() / 100
        if spent.item() > 15:
            break
    return h, spent


def given_back_to_torch(x, w):
    h = x[0]
    for frame in x:
        h = cell(h, frame, w) / (1 + h.norm().item()) + torch.tensor(h.mean().item())
    return h


def walking_back(x, w):
    pointers, path = [*x.argsort(-1)], [0]
    for pointer in reversed(pointers):
        path.append(pointer[1][path[-1]].item())
    return path


def choosing_rows(x, w):
    h, word, words = x[0, 0], 0, []
    for t in range(len(x)):
        h = cell(h, x[word, 1] + x[t, 0], w)
        word = int(h.argmax()) % 3 + 1
        words.append(word)
        if word in {0, 7}:
            break
    return h, words


def beyond_any_dtype(x, w):
    h, digest = x[0], 1
    for frame in x:
        h = cell(h, frame, w)
        digest = digest * 31 + h.argmax().item()
    return h, digest


def looking_up_words(x, w):
    h, words = x[0, 0], []
    for frame in x:
        h = cell(h, frame[0], w)
        words.append("abc"[h.argmax().item()])
    return h, words


def looking_up_numbers(x, w):
    h, sizes = x[0, 0], [1.0, 2.0, 0.5]
    for frame in x:
        h = cell(h, frame[0], w) * sizes[h.argmax().item()]
    return h


FUSED = summed_and_logged, counted, compared_to_end, given_back_to_torch, walking_back


@pytest.mark.parametrize("loop", [*FUSED, choosing_rows, beyond_any_dtype])
def test_a_number_from_a_tensor_stays_in_the_kernel(loop):
    check(loop, dtypes=[torch.float64])


def test_such_numbers_beside_float32():
    check(counted, dtypes=[torch.float32])


@pytest.mark.parametrize("loop", [looking_up_words, looking_up_numbers])
def test_a_number_that_python_needs_keeps_the_loop_plain(loop):
    assert "a tensor's value" in check(loop, "plain")


def test_pythons_exception_comes_at_its_step():
    log = []

    @fuse
    def loop(x, w):
        h, left = x[0], torch.tensor(14.0)
        for frame in x:
            h, left = cell(h, frame, w), left - 1
            log.append(1 / left.item())

    with always_paying(), pytest.raises(ZeroDivisionError):
        loop(*arguments())
    assert log == [1 / k for k in range(13, 0, -1)]
    assert fusion_report(loop).startswith("fused")


def test_a_sampler_ends_as_often_as_it_should():
    @fuse
    def sample(odds):
        words = []
        for _ in range(400):
            words.append(torch.multinomial(odds, 1).item())
            if len(words) > 10 and words[-1] == 0:
                break
        return len(words) - 10

    torch.manual_seed(0)
    lengths, verdicts = [], set()
    with always_paying():
        for _ in range(100):
            lengths.append(sample(torch.tensor([0.1, 0.9])))
            verdicts.add(fusion_report(sample).split()[0])
    assert 7 < sum(lengths) / 100 < 13  # three standard errors around 10
    assert "fused" in verdicts


def dividing_by_an_integer(x, w):
    return [(w / round(frame[0, 0].item() / 9)).detach().sign() for frame in x]


def choosing_a_truth_or_an_integer(x, w):
    return [torch.where(frame > 0, True, t) for t, frame in enumerate(x)]


@pytest.mark.parametrize("loop", [dividing_by_an_integer, choosing_a_truth_or_an_integer])
def test_an_integer_stays_one(loop):
    check(loop, dtypes=[torch.float64])


def test_torch_still_refuses_nan_for_an_integer():
    @fuse
    def loop(x):
        return [torch.full((2,), frame.sum().item(), dtype=torch.int64) for frame in x]

    x = arguments()[0].detach()
    x[12] = math.nan
    with always_paying(), pytest.raises(RuntimeError, match="cannot be converted"):
        loop(x)
    assert fusion_report(loop).startswith("fused")
