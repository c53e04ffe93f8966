"""Models from PyPI before and after `replace_rnns`: their outputs, gradients and speed.

Their code is untouched, and their weights are random. In an environment of its own:

pip install . gluonts sb3-contrib asteroid-filterbanks huggingface_hub scipy soundfile requests
pip install --no-deps denoiser asteroid
python benchmarks/published_models.py
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from measure import interleave, print_table, processor
from torch import Tensor, nn

from torchnerv.nn import replace_rnns

Case = tuple[nn.Module, Callable[[Any], Tensor]]  # a model, and what calls it on a batch


def demucs() -> Case:
    from denoiser.demucs import Demucs

    noisy = torch.randn(2, 1, 16000)
    return Demucs(hidden=48), lambda model: model(noisy)


def dprnn(cell: str) -> Case:
    from asteroid.masknn import DPRNN

    mixture = torch.randn(1, 64, 1000)
    return DPRNN(64, 1, n_repeats=2, rnn_type=cell), lambda model: model(mixture)


def deep_ar() -> Case:
    from gluonts.torch.model.deepar import DeepARModel

    model = DeepARModel("h", context_length=168, prediction_length=24, dropout_rate=0.0)
    batch = {name: x.add(1).cumsum(-1).sin().abs() for name, x in _zeros(model).items()}
    batch["feat_static_cat"] = batch["feat_static_cat"].long()
    batch["past_observed_values"].fill_(1)
    future = {"future_target": torch.rand(32, 24), "future_observed_values": torch.ones(32, 24)}
    return model, lambda model: model.loss(**batch, **future)


def _zeros(model: Any) -> dict[str, Tensor]:
    return model.describe_inputs(batch_size=32).zeros()


def recurrent_ppo(ends: float) -> Case:
    from sb3_contrib import RecurrentPPO
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    policy = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", device="cpu").policy
    seen, actions, starts = torch.randn(512, 4), torch.randint(2, [512]), torch.rand(512) < ends
    states = RNNStates(*(tuple(pair) for pair in torch.randn(2, 2, 1, 4, 256)))

    def run(model: Any) -> Tensor:
        values, *rest = model.evaluate_actions(seen, actions, states, starts.float())
        return torch.stack([values[:, 0], *rest])

    return policy, run


CASES: dict[tuple[str, str], Callable[[], Case]] = {
    ("denoiser", "Demucs, 2 clips of 1 s"): demucs,
    **{
        ("asteroid", f"DPRNN with {cell}s, 1,000 frames"): partial(dprnn, cell)
        for cell in ("LSTM", "GRU", "RNN")
    },
    ("gluonts", "DeepAR, 32 series of 192 hours"): deep_ar,
    ("sb3-contrib", "RecurrentPPO, 4 rollouts of 128 steps"): partial(recurrent_ppo, 0),
    ("sb3-contrib", "the same with episodes' ends"): partial(recurrent_ppo, 0.02),
}


def training(model: nn.Module, run: Callable[[Any], Tensor]) -> list[Tensor]:
    """Return the output, and all gradients in one vector."""
    output, leaves = run(model), list(model.parameters())
    gradients = torch.autograd.grad(output.square().mean(), leaves, materialize_grads=True)
    return [output.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, rows = parser.parse_args().rounds, []
    for (package, name), make in CASES.items():
        torch.manual_seed(0)
        stock, run = make()
        models = {"ours": replace_rnns(copy.deepcopy(stock)), "stock": stock}
        pairs = zip(*(training(model, run) for model in models.values()), strict=True)
        row = [f"{package} {version(package)}", name]
        row += [f"{(ours - theirs).abs().max() / theirs.abs().max():.0e}" for ours, theirs in pairs]
        for work in (partial(training, run=run), torch.no_grad()(run)):
            times = interleave({key: partial(work, model) for key, model in models.items()}, rounds)
            row.append(f"{times['stock'] / times['ours']:.2f}x")
        rows.append(row)
    header = ["package", "model", "output error", "gradient error", "training", "inference"]
    print_table(f"{processor()}, {torch.get_num_threads()} threads", header, rows)


if __name__ == "__main__":
    main()
