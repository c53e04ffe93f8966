"""The recipe that spots spoken words in a stream."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import report_change
from torchnerv.cli.recipes.signals import SignalRecipe, fill_in
from torchnerv.cli.runs.settings import absolute
from torchnerv.data import SpotterDataModule
from torchnerv.data.readers.files import expand
from torchnerv.data.readers.manifest import is_manifest, read_manifest
from torchnerv.data.readers.recording import Recording
from torchnerv.data.signals.word_streams import samples_of
from torchnerv.errors import UserError
from torchnerv.models.spotter import FIRST_WORD, LATENCY, Spotter, find_words
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.utils.spreadsheet import csv_rows


@torch.no_grad()
def _rows(model: Spotter, recording: Recording) -> list[tuple[float, float, str, float]]:
    """Return the start, end, label and probability of each word, with the file's own times."""
    hop, rate, offset = model.hop, model.sample_rate, recording.segment.offset
    silence = np.zeros(3 * LATENCY * hop, np.float32)  # in which a last word comes to its end
    size = -len(silence)

    def steps() -> Iterator[list[float]]:
        nonlocal size
        state, left = None, silence[:0]
        for part in chain(samples_of(recording, rate), [silence]):
            size, left = size + len(part), np.concatenate([left, part])
            whole, left = np.split(left, [len(left) // hop * hop])
            if len(whole):
                samples = torch.from_numpy(whole).view(-1, 1, hop).to(model.output.weight)
                outputs, state = model(samples, state)
                yield from outputs[:, 0].tolist()

    def time(step: int) -> float:
        return round(offset + min(max(0, step * hop), size) / rate, 3)

    words = [*find_words(steps(), model.threshold)]  # all of them, so that the size is known
    return [(time(a), time(b), model.classes[label], round(p, 4)) for a, b, label, p in words]


class SpotterRecipe(SignalRecipe):
    data: SpotterDataModule
    output = "words.csv"

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        self.data = data = build(config["data"], seed=config["seed"])
        fill_in(config["model"], {"sample_rate": data.sample_rate, "words": data.words})

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        model = checkpoint.section("model", trust=True)  # nothing of it is built here
        if labels := given.pop("labels", None):
            given["val_labels"] = labels
        elif absolute(given.get("path", stored["path"])) != absolute(stored["path"]):
            rows = read_manifest(given["path"], (stored | given)["encoding"])
            if any(row.label for row in rows):  # which count, and not those of training
                stored = stored | {"labels": None, "val_labels": None}
        if "keywords" in given:
            raise UserError("data.keywords cannot change: a model spots the words of its training")
        known = {"keywords": model["words"], "sample_rate": model["sample_rate"]}
        changed = self._make_evaluation_data(checkpoint, stored, given, **known)
        name = self.data.val_name
        if changed:
            report_change(name, given, held_out=name.startswith("a share of"))
        return f"a stream of {self.data.val} from {name}{self._warning()}"

    def _warning(self) -> str:
        """Return a line on the words that validation cannot score, if there are any."""
        words = enumerate(self.data.words, FIRST_WORD)
        absent = [word for label, word in words if label not in self.data.val.rows[:, 0]]
        return f"\nwarning: no recording there is labelled {absent}" if absent else ""

    def summary(self) -> str:
        data = self.data
        return (
            f"{data.train} at {data.sample_rate} Hz, labels to spot: {len(data.words)}\n"
            f"Validation: a stream of {data.val} from {data.val_name}{self._warning()}"
        )

    def predict(self, model: Spotter, stored: Config, given: Config, output: Path) -> str:
        if other := given.keys() - {"path", "encoding"}:
            raise UserError(f"data.{min(other)} does not apply to a spotter's predictions")
        path, encoding = ((stored | given)[key] for key in ("path", "encoding"))
        if keyed := is_manifest(path):
            recordings = read_manifest(path, encoding)
        else:
            recordings = [Recording(str(file), file, None, None) for file in expand(path)]
        keyed, count = keyed or not Path(str(path)).expanduser().is_file(), 0
        with csv_rows(output) as writer:
            writer.writerow(["start", "end", "label", "probability", *(["key"] if keyed else [])])
            for recording in recordings:
                rows = _rows(model, recording)
                writer.writerows([*row, recording.key] if keyed else row for row in rows)
                count += len(rows)
        return f"Wrote {count:,} words to {output}"
