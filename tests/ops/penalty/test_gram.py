import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.operations import Operations
from torchnerv.nn.functional import dot_penalty
from torchnerv.ops.penalty import gram, reference

LAYOUTS = {
    "contiguous": lambda y: y,
    "channels last": lambda y: y.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda y: (
        y.repeat_interleave(2, -1)[..., ::2].transpose(0, 1).contiguous().transpose(0, 1)
    ),
}


def with_gradient(function, output, exact=False):
    value = function(output := output.detach().requires_grad_(), exact)
    return value, torch.autograd.grad(3 * value, output)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=5),
    st.sampled_from(list(LAYOUTS)),
    st.booleans(),
    st.booleans(),
)
def test_equals_the_reference(device, shape, layout, exact, dead):
    output = torch.randn(shape, dtype=torch.float64, device=device)
    output[:, 0] *= not dead
    expected = with_gradient(reference.dot_penalty, output, exact)
    torch.testing.assert_close(
        with_gradient(dot_penalty, LAYOUTS[layout](output), exact), expected, rtol=1e-10, atol=1e-10
    )
    functional = torch.func.grad_and_value(lambda y: 3 * dot_penalty(y, exact))(output)
    torch.testing.assert_close(functional, (expected[1], 3 * expected[0]), rtol=1e-10, atol=1e-10)


def test_the_exact_gradient_is_the_derivative():
    output = torch.randn(2, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(dot_penalty, (output, True))
    assert dot_penalty(torch.tensor([[1.0, 1.0, 0.0], [0.0, 1.0, 0.0]])).item() == pytest.approx(
        0.25
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_outputs_are_summed_in_float32(dtype):
    output = (300 + 50 * torch.randn(4, 3, 5, 5)).to(dtype)
    with torch.autocast("cpu", dtype):
        value, gradient = with_gradient(lambda y, exact: 2**12 * dot_penalty(y), output)
    expected = with_gradient(
        lambda y, exact: 2**12 * reference.dot_penalty(y, exact), output.double()
    )
    torch.testing.assert_close((value, gradient), (expected[0].float(), expected[1].to(dtype)))


def test_one_product_each_way_and_no_copy_of_a_channels_last_output():
    output = LAYOUTS["channels last"](torch.randn(8, 4, 10, 10)).requires_grad_()
    with Operations() as seen:
        value = dot_penalty(output)
    assert seen.products == {(4, 800, 4): 1, (800, 4, 4): 1}
    assert output.nbytes <= seen.bytes < 1.1 * output.nbytes  # the gradient
    assert torch.autograd.grad(value, output)[0].stride() == output.stride()


def test_cosines():
    output = torch.tensor([[1.0, -2.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True)
    assert gram.cosines(gram.products(output))[0].tolist() == [[1, -1, 0], [-1, 1, 0], [0, 0, 0]]
