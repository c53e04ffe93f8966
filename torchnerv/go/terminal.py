"""Go in the terminal: the user moves for both sides, with the model's advice."""

from torchnerv.errors import UserError
from torchnerv.go.game import Game, name_of, point_at
from torchnerv.go.player import Player
from torchnerv.go.rules import BLACK, NOWHERE

_HELP = "Type a point such as Q16, or 1, 2 or 3 (Enter is 1), pass, undo or quit."


def _take(game: Game, best: list[int], answer: str) -> None:
    if answer in ("u", "undo"):
        game.undo()
    elif answer in ("p", "pass") or not (answer or best):
        game.play(game.to_move, NOWHERE)
    elif answer in ("", "1", "2", "3")[: len(best) + 1]:
        game.play(game.to_move, best[int(answer or 1) - 1])
    else:
        game.play(game.to_move, point_at(answer.replace(" ", "")))


def play(player: Player) -> None:
    """Until `quit` or the end of the input."""
    game = Game()
    print(_HELP)
    while True:
        best = dict(player.best(game, game.to_move, 3))
        print(f"\n{game.drawn({point: str(rank) for rank, point in enumerate(best, 1)})}\n")
        if game.moves[-2:] == [NOWHERE] * 2:
            print("Both have passed, so the game is over.")
        advice = [f"{i}: {name_of(point)} {p:.1%}" for i, (point, p) in enumerate(best.items(), 1)]
        print("   ".join(advice) or "No move is left but a pass.")
        while True:
            try:
                answer = input("Black (X)> " if game.to_move == BLACK else "White (O)> ")
                if (answer := answer.strip().lower()) in ("q", "quit", "exit"):
                    return
                _take(game, list(best), answer)
                break
            except UserError as error:
                print(f"{error}. {_HELP}")
            except (EOFError, KeyboardInterrupt):
                print()
                return
