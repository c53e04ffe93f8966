"""Go: the rules, positions from game records, and a player for the terminal and for GTP."""

from torchnerv.go.game import Game
from torchnerv.go.module import GoDataModule
from torchnerv.go.player import Player
from torchnerv.go.positions import SgfReader

__all__ = ["Game", "GoDataModule", "Player", "SgfReader"]
