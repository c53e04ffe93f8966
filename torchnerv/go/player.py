"""A move predictor's choice among the sensible moves."""

from itertools import islice

import torch

from torchnerv.go.game import Game
from torchnerv.go.rules import NOWHERE
from torchnerv.models.go_net import GoNet


class Player:
    def __init__(self, model: GoNet) -> None:
        self._model = model.eval()

    @torch.no_grad()
    def best(self, game: Game, colour: int, count: int) -> list[tuple[int, float]]:
        """The likeliest points and their probabilities, averaged over the symmetries.

        They are legal, fill no own eye and bring no earlier board back, so a game must end.
        """
        position = torch.from_numpy(game.position(colour)).to(self._model.planes.device)
        chances, legal = self._model.averaged(position).cpu(), game.legal(colour)
        sensible = (
            (point, float(chances[point]))
            for point in chances.argsort(descending=True, stable=True).tolist()
            if legal[point] and not game.is_eye(colour, point) and not game.repeats(colour, point)
        )
        return list(islice(sensible, count))

    def choose(self, game: Game, colour: int) -> int:
        """The best of them, or a pass if there is none."""
        return next((point for point, _ in self.best(game, colour, 1)), NOWHERE)
