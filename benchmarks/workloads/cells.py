"""Recurrent cells as a user would write them, for the benchmark of fused cells."""

import torch
from torch import Tensor, nn

import torchnerv
from torchnerv.nn import Network


class Cell(nn.Module):
    """`forward(x, *state)` gives the next state, whose first part is the output."""

    states = 1

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def loop(self, x: Tensor) -> Tensor:
        state, outputs = [x.new_zeros(x.shape[1], self.width)] * self.states, []
        for frame in x:
            state = self(frame, *state)
            outputs.append(state[0])
        return torch.stack(outputs)

    def scan(self, x: Tensor, backend: str) -> Tensor:
        init = (x.new_zeros(x.shape[1], self.width),) * self.states
        return torchnerv.scan(lambda s, x: (s := self(x, *s), s[0]), init, x, backend=backend)[1]

    def network(self, backend: str) -> Network:
        state = [f"cell.{k}" for k in range(self.states)]
        connections = {"cell": ["x", *(f"{port}@-1" for port in state)]}
        sizes = dict.fromkeys(state, self.width)
        return Network(
            {"x": self.width}, {"cell": self}, connections, "cell.0", sizes, backend=backend
        )


class ProjectedLSTM(Cell):
    states = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates, self.projection = (
            nn.Linear(2 * width, 4 * width),
            nn.Linear(width, width, False),
        )
        self.peepholes = nn.Parameter(0.1 * torch.randn(3, width))

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        i, f, g, o = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        p_i, p_f, p_o = self.peepholes
        c = (f + p_f * c).sigmoid() * c + (i + p_i * c).sigmoid() * g.tanh()
        return self.projection((o + p_o * c).sigmoid() * c.tanh()), c


class LayerNormGRU(Cell):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_input, self.from_state = (
            nn.Sequential(nn.Linear(width, 3 * width, False), nn.LayerNorm(3 * width))
            for _ in range(2)
        )

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (
            self.from_input(x).chunk(3, 1),
            self.from_state(h).chunk(3, 1),
        )
        r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
        return ((1 - z) * (x_n + r * h_n).tanh() + z * h,)


class GRU(LayerNormGRU):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_input, self.from_state = (nn.Linear(width, 3 * width) for _ in range(2))


class LightGRU(Cell):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates = nn.Linear(2 * width, 2 * width)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        z, n = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
        z = z.sigmoid()
        return (z * h + (1 - z) * n.relu(),)


class LeakyRNN(Cell):
    def __init__(self, width: int, rate: float = 0.1) -> None:
        super().__init__(width)
        self.from_input, self.from_state = nn.Linear(width, width), nn.Linear(width, width, False)
        self.rate = rate

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return ((1 - self.rate) * h + self.rate * (self.from_input(x) + self.from_state(h)).tanh(),)


class Centred(LeakyRNN):
    """It reads its mean in Python, and so has no kernel."""

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return super().forward(x, h - float(h.detach().mean()))


class LSTM(Cell):
    states = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gates = nn.Linear(2 * width, 4 * width)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        i, f, g, o = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
