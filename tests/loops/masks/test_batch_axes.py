"""The batch may lie on any axis, or within one, and the kernel does not depend on its size."""

from types import SimpleNamespace

import pytest
import torch

from tests.loops.cases import compare, leaf
from torchnerv import explain, scan

WEIGHT = leaf(5, 5)


def layers(h, x):
    new = []
    for own in h:
        new.append(x := torch.layer_norm(own @ WEIGHT + x, [5]).tanh())
    return torch.stack(new), x


def without_inputs(h, _):
    return layers(h, 1)[0], h


def beams(h, x):
    scores = (h @ WEIGHT + x).view(-1, 7, 5).softmax(1)
    return (h := scores.flatten(0, 1)), h


def beams_of_one_input(h, x):
    return beams(h, x.repeat_interleave(7, 0))


def heads_first(h, x):
    return (h @ WEIGHT + x.repeat(7, 1)).tanh(), h.view(7, -1, 5).sum(0)


def filtered(z, x):
    y = z[0] + x
    return torch.stack([z[1] - y * WEIGHT[0, 0].tanh(), y * 0.1]), y


def apart(carry, x):
    return (carry[0] * 0.5 + x, (carry[1] @ WEIGHT).tanh().flip(0)), None


CASES = [
    (layers, lambda b: (leaf(4, b, 5), leaf(9, b, 5))),
    (lambda h, x: ((h * 0.5 + x).tanh(), h), lambda b: (leaf(4, b, 5), leaf(9, b, 5))),
    (lambda h, x: layers(h, x.t()), lambda b: (leaf(4, b, 5), leaf(9, 5, b))),
    (without_inputs, lambda b: (leaf(4, b, 5), None)),
    (beams, lambda b: (leaf(7 * b, 5), leaf(9, 7 * b, 5))),
    (beams_of_one_input, lambda b: (leaf(7 * b, 5), leaf(9, b, 5))),
    (heads_first, lambda b: (leaf(7 * b, 5), leaf(9, b, 5))),
    (filtered, lambda b: (leaf(2, b), leaf(9, b))),
    (apart, lambda b: ((leaf(b, 5), leaf(7, b, 5)), leaf(9, b, 5))),
]


@pytest.mark.parametrize(("step", "arguments"), CASES)
def test_one_kernel_serves_every_batch(step, arguments):
    kernels = set()
    for batch in (2, 3, 4, 5):
        title, kernel = explain(step, *arguments(batch), length=9, backend="fused").split("\n", 1)
        assert f"of {batch} rows" in title
        kernels.add(kernel)
        compare(step, *arguments(batch), [WEIGHT], length=9)
    assert len(kernels) == 1


def by_layers(step):
    """Return the step for a carry, and outputs of that shape, that have the batch first."""

    def moved(h, x):
        h, (y, all_layers) = step(h.transpose(0, 1), x)
        return h.transpose(0, 1), (y, all_layers.transpose(0, 1))

    return moved


def with_batch_second(step, init, xs, reset_to, dim=0, **options):
    h, (y, all_layers) = scan(
        step, init.transpose(0, 1), xs, reset_to=reset_to.transpose(0, 1), dim=dim, **options
    )
    return h.transpose(0, 1), (y, all_layers.transpose(2, 1 - dim))


@pytest.mark.parametrize("backend", ["fused", "stepped"])
@pytest.mark.parametrize(
    ("batch", "dim", "has_memory"), [(3, 0, False), (3, 1, False), (4, 0, False), (4, 0, True)]
)
def test_lengths_and_resets(backend, batch, dim, has_memory):
    memory = leaf(batch, 5) if has_memory else 0

    def step(h, x):
        h, y = layers(h, x + memory)
        return h, (y, h)

    def run(_, *arguments, **options):
        return with_batch_second(step, *arguments, **options)

    xs, resets = leaf(9, batch, 5), torch.rand(9, batch) < 0.3
    xs, resets = (xs.transpose(0, 1), resets.t()) if dim else (xs, resets)
    masks = {"lengths": torch.tensor([9, 0, 5, 7][:batch]), "resets": resets, "dim": dim}
    arguments = by_layers(step), leaf(batch, 4, 5), xs, [WEIGHT], backend, run
    compare(*arguments, reset_to=leaf(1, 4, 5), **masks)


def test_a_batch_that_is_first_beside_an_axis_of_its_size():
    def step(h, x):
        return h.flip(1) * 0.5 + x[:, None], h

    compare(step, leaf(3, 3, 5), leaf(9, 3, 5), lengths=torch.tensor([9, 2, 5]))


@pytest.mark.parametrize("batch", [3, 4])
def test_state_in_an_attribute(batch):
    held = SimpleNamespace(h=torch.zeros(4, batch, 5).double())

    def keeping(_, x):
        held.h, y = layers(held.h, x)
        return None, y

    xs, masks = leaf(9, batch, 5), {"lengths": [9, 2, 5, 1][:batch], "backend": "fused"}
    expected = scan(layers, held.h, xs, **masks)
    ys = scan(keeping, None, xs, **masks)[1]
    torch.testing.assert_close((held.h, ys), expected)


@pytest.mark.parametrize("batch", [3, 4])
def test_compiled(batch):
    def run(h, xs, lengths, resets):
        return scan(layers, h, xs, lengths=lengths, resets=resets)

    masks = torch.tensor([9, 2, 5, 1][:batch]), torch.rand(9, batch) < 0.3
    arguments = leaf(4, batch, 5), leaf(9, batch, 5), *masks
    compiled = torch.compile(run, backend="eager", fullgraph=batch != 4)
    torch.testing.assert_close(compiled(*arguments), run(*arguments))


@pytest.mark.parametrize("shape", [(6, 5), (5, 3)])
def test_masks_need_an_axis_of_their_own(shape):
    with pytest.raises(ValueError, match=r"init\[1\].*needs an axis for the batch of 3 rows"):
        scan(lambda h, x: (h, x), (leaf(3), leaf(*shape)), leaf(2, 3), lengths=[1, 2, 2])


@pytest.mark.filterwarnings("ignore")
def test_exported_with_a_free_batch():
    class Model(torch.nn.Module):
        def forward(self, h, xs, lengths):
            return scan(lambda h, x: (h.flip(0) / 2 + x, (h[0], h)), h, xs, lengths=lengths)

    def arguments(batch):
        return torch.randn(4, batch, 5), torch.randn(7, batch, 5), torch.randint(8, [batch])

    free = torch.export.Dim("batch")
    program = torch.export.export(
        Model(), arguments(3), dynamic_shapes=({1: free}, {1: free}, {0: free})
    )
    torch.testing.assert_close(program.module()(*(given := arguments(4))), Model()(*given))
