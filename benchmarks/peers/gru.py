"""What people use today in place of `torchnerv.nn.GRU`, given the weights of a `torch.nn.GRU`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Model = Callable[[Tensor], Tensor]
Peer = tuple[Model, nn.Module]  # and the module that holds its parameters


def training_step(
    model: Model, module: nn.Module, x: Tensor, d_output: Tensor
) -> Callable[[], None]:
    """Forward and backward, with the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    wanted = [x, *module.parameters()]

    def run() -> None:
        torch.autograd.grad(model(x), wanted, d_output)

    return run


def step_loop(
    stock: nn.GRU,
    resets: Tensor | None = None,
    lengths: Tensor | None = None,
    reset_after: bool = True,
) -> Peer:
    cell = nn.GRUCell(stock.input_size, stock.hidden_size).to(stock.weight_hh_l0)
    cell.load_state_dict({name.removesuffix("_l0"): p for name, p in stock.state_dict().items()})

    def reset_before(x: Tensor, h: Tensor) -> Tensor:
        split = 2 * cell.hidden_size
        (w_rz, w_n), (b_rz, b_n) = cell.weight_hh.split(split), cell.bias_hh.split(split)
        i_rz, i_n = F.linear(x, cell.weight_ih, cell.bias_ih).split(split, dim=1)
        r, z = torch.sigmoid(i_rz + F.linear(h, w_rz, b_rz)).chunk(2, dim=1)
        return torch.lerp(torch.tanh(i_n + F.linear(r * h, w_n, b_n)), h, z)

    def model(x: Tensor) -> Tensor:
        h, outputs = x.new_zeros(x.shape[1], cell.hidden_size), []
        kept = None if resets is None else ~resets[..., None]
        if lengths is not None:
            real = (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
        for t, x_t in enumerate(x):
            new = (cell if reset_after else reset_before)(x_t, h if kept is None else h * kept[t])
            h = new if lengths is None else torch.where(real[t], new, h)
            outputs.append(h)
        return torch.stack(outputs) if lengths is None else torch.stack(outputs) * real

    return model, cell


def torchrl(stock: nn.GRU, resets: Tensor, backend: str) -> Peer:
    """TorchRL's `GRUModule`, fed in its own batch-first layout."""
    from tensordict import TensorDict
    from torchrl.modules import GRUModule, set_recurrent_mode

    module = GRUModule(
        stock.input_size,
        stock.hidden_size,
        in_keys=["x", "h"],
        out_keys=["y", ("next", "h")],
        recurrent_backend=backend,
        device=resets.device,
    ).to(stock.weight_hh_l0.dtype)
    module.gru.load_state_dict(stock.state_dict())
    is_init = resets.t()[..., None].contiguous()

    def model(x: Tensor) -> Tensor:
        batch = TensorDict({"x": x.transpose(0, 1), "is_init": is_init}, is_init.shape[:2])
        with set_recurrent_mode(True):
            return module(batch)["y"].transpose(0, 1)

    return model, module


def onnx_runtime(stock: nn.GRU, threads: int) -> Model:
    """A session of one GRU node whose weights are constants, so that it may pack them once."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def reordered(stacked: Tensor) -> Tensor:
        r, z, n = stacked.detach().chunk(3)
        return torch.cat([z, r, n])[None]

    w, r, b_w, b_r = map(reordered, stock.parameters())
    constants = {"W": w, "R": r, "B": torch.cat([b_w, b_r], dim=1)}
    node = helper.make_node(
        "GRU", ["X", *constants], ["Y"], hidden_size=stock.hidden_size, linear_before_reset=1
    )
    graph = helper.make_graph(
        [node],
        "gru",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, ["T", "B", stock.input_size])],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: torch.from_numpy(session.run(None, {"X": x.numpy()})[0][:, 0])
