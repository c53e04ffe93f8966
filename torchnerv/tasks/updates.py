"""Which batches end in an update of the weights."""

from lightning import Trainer


class Updates:
    """Tells a callback whether a batch has made an update, or has only added to the gradient.

    Make one when training starts, and ask it at the end of every batch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._step = trainer.global_step

    def made(self, trainer: Trainer) -> bool:
        before, self._step = self._step, trainer.global_step
        return self._step > before
