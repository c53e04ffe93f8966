"""Hydrology, differential equations, filters, control and forecasting."""

from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .workload import Case, workload

WEATHER = ["rain", "evaporation", "coldest", "warmest"]


def _catchments(count: int, days: int, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """A configuration of NeuralHydrology, and a batch of weather and attributes that fits it."""
    from neuralhydrology.utils.config import Config

    attributes = [f"attribute {i}" for i in range(27)]
    common = {"dynamic_inputs": WEATHER, "static_attributes": attributes, "seq_length": days}
    common |= {"target_variables": ["flow"], "head": "regression", "hidden_size": 64}
    weather = {name: 5 * torch.rand(count, days, 1) for name in WEATHER}
    weather["coldest"] -= 5
    return Config(common | settings), {"x_d": weather, "x_s": torch.randn(count, 27)}


@workload("Hydrology", "neuralhydrology", "EA-LSTM, 32 basins of 270 days, width 64")
def ea_lstm() -> Case:
    from neuralhydrology.modelzoo.ealstm import EALSTM

    config, batch = _catchments(32, 270, model="ealstm")
    model = EALSTM(config).to(torch.get_default_dtype())
    return Case(model, lambda model: model(batch)["y_hat"])


@workload("Hydrology", "neuralhydrology", "LSTM with SHM, 32 basins of 365 days")
def shm() -> Case:
    from neuralhydrology.modelzoo.hybridmodel import HybridModel

    settings = {"conceptual_model": "SHM", "dynamic_conceptual_inputs": WEATHER, "warmup_period": 0}
    settings["custom_normalization"] = {name: {} for name in [*WEATHER, "flow"]}
    config, batch = _catchments(32, 365, model="hybrid_model", **settings)
    return Case(HybridModel(config), lambda model: model(batch)["y_hat"])


@workload("Hydrology", "hy2dl", "HBV, 32 basins of 365 days, 4 components")
def hbv() -> Case:
    from hy2dl.modelzoo.hbv import HBV

    settings = SimpleNamespace(
        num_conceptual_models=4, dynamic_parameterization_conceptual_model=[]
    )
    model = nn.ModuleDict({"physics": HBV(settings)})
    ranges = model.physics.parameter_ranges
    model["net"] = nn.Linear(3, 4 * len(ranges))
    weather = torch.rand(32, 365, 3) * torch.tensor([10.0, 3, 20]) - torch.tensor([0.0, 0, 5])
    forcing = dict(zip(["precipitation", "pet", "temperature"], weather.unbind(2), strict=True))

    def run(model: Any) -> Tensor:
        shares = model.net(weather / 10).sigmoid().split(4, 2)
        pairs = zip(ranges.items(), shares, strict=True)
        parameters = {name: low + (high - low) * share for (name, (low, high)), share in pairs}
        return model.physics(forcing, parameters)["y_hat"]

    return Case(model, run)


class NeuralODE(nn.Module):
    """The network and the call of torchdiffeq's demonstration, which fits a spiral."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def slope(self, time: Tensor, y: Tensor) -> Tensor:
        return self.net(y**3)

    def forward(self, start: Tensor, times: Tensor) -> Tensor:
        from torchdiffeq import odeint

        return odeint(self.slope, start, times, method="rk4")


@workload("Differential equations", "torchdiffeq", "Neural ODE, 32 paths of 200 steps of RK4")
def neural_ode() -> Case:
    start, times = torch.randn(32, 2), torch.linspace(0, 1, 200)
    return Case(NeuralODE(), lambda model: model(start, times))


@workload("Differential equations", "torchdyn", "Neural ODE, 32 paths of 200 steps of RK4")
def torchdyn_ode() -> Case:
    from torchdyn.core import NeuralODE

    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))
    start, times = torch.randn(32, 4), torch.linspace(0, 1, 200)
    with redirect_stdout(None):  # it says that the network takes no time
        model = NeuralODE(net, solver="rk4", sensitivity="autograd")
    return Case(model, lambda model: model(start, times)[1])


class Tracker(nn.Module):
    """Learns the noises of a filter for points that move in a plane at a steady speed."""

    def __init__(self) -> None:
        super().__init__()
        self.process = nn.Parameter(torch.zeros(4))
        self.measurement = nn.Parameter(torch.zeros(2))

    def forward(self, positions: Tensor) -> Tensor:
        from torch_kf import GaussianState, KalmanFilter

        motion = torch.eye(4) + torch.diag(torch.ones(2), 2)
        noises = self.process.exp().diag(), self.measurement.exp().diag()
        kalman = KalmanFilter(motion, torch.eye(2, 4), *noises)
        tracks = positions.shape[1]
        start = GaussianState(torch.zeros(tracks, 4, 1), torch.eye(4).repeat(tracks, 1, 1))
        return kalman.filter(start, positions, return_all=True).mean


@workload("Filters", "torch-kf", "Kalman filter, 64 tracks of 300 steps")
def kalman() -> Case:
    positions = torch.randn(300, 64, 2, 1).cumsum(0)
    return Case(Tracker(), lambda model: model(positions))


@workload("Reinforcement learning", "sb3-contrib", "RecurrentPPO, 4 rollouts of 128 steps")
def recurrent_ppo() -> Case:
    from sb3_contrib import RecurrentPPO
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    policy = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", device="cpu").policy
    # The package turns observations into float32, whatever its weights are.
    policy.features_extractor.register_forward_hook(lambda _, __, x: x.to(seen.dtype))
    seen, actions = torch.randn(512, 4), torch.randint(2, [512])
    starts = (torch.rand(512) < 0.02).to(seen.dtype)
    states = RNNStates(*(tuple(pair) for pair in torch.randn(2, 2, 1, 4, 256)))

    def run(model: Any) -> Tensor:
        values, *rest = model.evaluate_actions(seen, actions, states, starts)
        return torch.stack([values[:, 0], *rest])

    return Case(policy, run)


@workload("Control", "pypose", "LQR, 16 systems of 100 steps")
def regulator() -> Case:
    from pypose.module import LQR, LTI

    motion, steering = torch.eye(4) + 0.05 * torch.randn(16, 4, 4), torch.randn(16, 4, 2)
    system = LTI(motion, steering, torch.eye(4).repeat(16, 1, 1), torch.zeros(16, 4, 2))
    start, slopes = torch.randn(16, 4), torch.randn(16, 100, 6)

    class Planner(nn.Module):
        """Learns the weights of a quadratic cost."""

        def __init__(self) -> None:
            super().__init__()
            self.weights = nn.Parameter(torch.zeros(6))

        def forward(self) -> Tensor:
            costs = self.weights.exp().diag().repeat(16, 100, 1, 1)
            return LQR(system, costs, slopes, 100)(start)[1]

    return Case(Planner(), lambda model: model())


@workload("Forecasting", "pytorch-forecasting", "xLSTMTime's sLSTM, 32 series of 96 hours")
def xlstm_time() -> Case:
    from pytorch_forecasting.layers import sLSTMNetwork

    series = torch.randn(96, 32, 7)
    model = sLSTMNetwork(input_size=7, hidden_size=32, num_layers=2, output_size=24)
    return Case(model, lambda model: model(series)[0])
