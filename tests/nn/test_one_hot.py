import pytest
import torch

from torchnerv.nn import OneHot


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.uint16, torch.int64]
)
def test_any_integer_type(dtype):
    rows = OneHot(256)(torch.tensor([0, 255], dtype=dtype))
    torch.testing.assert_close(rows, torch.eye(256)[[0, 255]])


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 4)])
def test_any_shape(shape):
    ids = torch.randint(5, shape)
    torch.testing.assert_close(OneHot(5)(ids), torch.eye(5)[ids])


@pytest.mark.parametrize("wrong", [256, -1])
@pytest.mark.parametrize(
    "wrap",
    [lambda m: m, torch.func.vmap, lambda m: torch.compile(m, fullgraph=True, backend="aot_eager")],
    ids=["eager", "vmap", "compiled"],
)
def test_an_id_out_of_range_is_named(wrong, wrap):
    with pytest.raises(IndexError, match=rf"token id {wrong} is outside \[0, 256\)"):
        wrap(OneHot(256))(torch.tensor([3, wrong]))


def test_the_dtype_follows_the_module_and_is_not_saved():
    ids = torch.tensor([1])
    assert OneHot(2, torch.float16)(ids).dtype == torch.float16
    assert OneHot(2).double()(ids).dtype == torch.float64
    assert not OneHot(2).state_dict()


def test_refuses_floats():
    with pytest.raises(TypeError, match="integer ids"):
        OneHot(2)(torch.tensor([1.0]))
