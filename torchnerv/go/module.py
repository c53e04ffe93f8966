"""Game records as training and validation batches."""

import zlib

import numpy as np

from torchnerv.data.buffers.base import Device
from torchnerv.data.buffers.modules import SplitDataModule
from torchnerv.data.readers.files import Paths
from torchnerv.data.readers.table import Subset, held_out
from torchnerv.errors import UserError
from torchnerv.go.positions import SgfReader


def _games(reader: SgfReader, chosen: np.ndarray | slice = slice(None)) -> Subset:
    games = Subset(reader, np.arange(len(reader))[chosen])
    games.fingerprint = zlib.crc32(reader.checksums[chosen].data)  # wherever the files lie
    return games


class GoDataModule(SplitDataModule):
    """Batches of positions as `"inputs"`, with the points played as `"targets"`.

    Args:
        path: As for `SgfReader`. With None, there is no training.
        val_path: By default `val_fraction` of the games, picked by their moves. No copy of a
            validation game is trained on.

    The other arguments are `ShuffleBufferDataModule`'s.
    """

    def __init__(
        self,
        path: Paths | None,
        val_path: Paths | None = None,
        *,
        val_fraction: float = 0.01,
        batch_size: int = 128,
        buffer_size: int = 2**20,
        buffer_device: Device = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, buffer_size, buffer_device, seed)
        if val_path is not None:
            self.val, self.train = _games(val := SgfReader(val_path)), None
            if path is not None:
                games = SgfReader(path)
                if not (unseen := ~np.isin(games.checksums, val.checksums)).any():
                    raise UserError(f"every game of {path} is also in {val_path}")
                self.train = _games(games, unseen)
        elif path is not None:
            games = SgfReader(path)
            chosen = held_out(games.checksums, val_fraction, f"games in {path}")
            self.train, self.val = _games(games, ~chosen), _games(games, chosen)
        else:
            raise UserError("data.path=... is required: SGF files in a folder or a tar archive")
