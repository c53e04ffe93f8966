"""`torchnerv play`: Go in the terminal, or a GTP engine on standard input and output."""

import sys

from torchnerv.cli.commands.outputs import flag
from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError
from torchnerv.go import Game, Player, gtp, terminal
from torchnerv.models import GoNet
from torchnerv.serialization.checkpoint import Checkpoint


def run(config: Config) -> None:
    as_engine, checkpoint = flag(config, "gtp"), Checkpoint.read(config["checkpoint"])
    if not isinstance(model := checkpoint.model(config["trust_checkpoint"]), GoNet):
        raise UserError(f"{checkpoint.path} holds no Go model: train one with experiment=go")
    player = Player(model)
    player.choose(game := Game(), game.to_move)  # compiles before a clock runs
    if as_engine:
        gtp.Engine(player).serve((line.decode("latin-1") for line in sys.stdin.buffer), sys.stdout)
    else:
        terminal.play(player)
