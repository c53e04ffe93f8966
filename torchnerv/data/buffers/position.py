"""Where a buffer stands: its rank, its epoch, and the batches of that which are out."""

import warnings

import torch.distributed as dist

from torchnerv.utils.arguments import at_least


class Position:
    """Each `iter()` is one whole epoch, whose order follows from `seed` and the epoch alone.

    Handing out its last batch moves on to the next epoch, and so does a new `iter()` after one that
    was abandoned. Only `load_state_dict` makes an iteration begin in the middle. With several
    ranks, a peek at one batch keeps the epoch, since the other ranks may not have peeked.
    """

    shuffle: bool
    _rank: int | None
    _world_size: int | None
    _position: tuple[int, int]  # the epoch, and its batches handed out
    _restored: bool  # whether the next iteration begins at that very batch
    _chosen = False  # whether `set_epoch` was called after the latest batch
    _peeked_from: tuple[int, int] | None = None  # a chosen position, from which one batch is out
    _peeked = False  # whether a peek has been undone, and no pass has gone further since

    @staticmethod
    def _distributed() -> bool:
        return dist.is_available() and dist.is_initialized()

    @property
    def rank(self) -> int:
        """This process's number among the ranks.

        It is looked up late, because Lightning starts its process group after the script's set-up.
        """
        if self._rank is not None:
            return self._rank
        return dist.get_rank() if self._distributed() else 0

    @property
    def world_size(self) -> int:
        """The number of ranks that share the data."""
        return self._world_size or (dist.get_world_size() if self._distributed() else 1)

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0. It rises as an epoch's last batch goes out."""
        return self._position[0]

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's order. A restored position in that same epoch is kept."""
        if at_least(0, "epoch", epoch) != self.epoch:
            self._position = (int(epoch), 0)
        if self._peeked_from and self._peeked_from[0] != epoch:
            self._peeked_from = None
        self._chosen, self._peeked = True, False

    def seek(self, epoch: int, batch: int) -> None:
        """Make that batch of that epoch the next one to be drawn."""
        self._position, self._restored, self._peeked = (epoch, batch), True, False

    def _restart(self, cause: str) -> None:
        self._position = (self.epoch, 0)
        message = f"the epoch restarts, because this differs from the saved state: {cause}"
        warnings.warn(message, stacklevel=3)

    def _first_position(self) -> tuple[int, int]:
        """Return where an iteration begins, which depends on how the one before has ended."""
        if self._restored:
            return self._position
        if (before := self._peeked_from) is not None:
            # After an epoch's last batch, a peek cannot be told from a loop that stops at `len()`.
            if self._position[1] > 0 and not self._peeked:
                self._peeked = self._chosen = True
                return before
            if before[1] > 0:
                warnings.warn(
                    "an epoch begins anew, although only one batch was drawn since "
                    "load_state_dict. If that was a peek, load the state again",
                    stacklevel=3,
                )
        abandoned = self._position[1] > 0 and not self._chosen
        if abandoned and self.world_size > 1 and self.shuffle:
            if self._position[1] == 1 and not self._peeked:
                self._peeked = True
                return self.epoch, 0
            warnings.warn(
                "a pass was abandoned, so this rank moves on to the next epoch. Unless all ranks "
                "do, they share some rows and miss others: call set_epoch before each pass",
                stacklevel=3,
            )
        return self.epoch + abandoned, 0
