"""The index of Kaldi archives and scripts: for each key, a file, an offset and a range of rows."""

import gzip
import hashlib
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchnerv.data.readers.cache import packed, prepared, progress, scratch_folder, unpacked
from torchnerv.data.readers.eviction import Lease
from torchnerv.data.readers.files import SPECIFIER, Paths, Referents, expand, gzipped, kind, lines
from torchnerv.data.readers.kaldi_archive import entries, read_header
from torchnerv.data.readers.wav_scp import lists_audio, read_wav_scp
from torchnerv.errors import UserError

_PLACE = re.compile(r"(.*?)(?::(\d+))?(?:\[(?:(\d+):(\d+)|:)?(?:,(?:(\d+):(\d+)|:))?\])?")
_ROWS_PAST_THE_END = 3  # that Kaldi forgives in a range, for rounded segment times
_COPY = "unpacked.ark"  # in the cache: what was gzipped, or came from a pipe


class Place(NamedTuple):
    file: int  # -1 is the copy
    offset: int
    first_row: int
    rows: int  # -1 is all, until the index is made
    first_column: int = 0
    columns: int = -1
    counted: int = -1  # the object's rows, where only utt2num_frames says so


class Index(NamedTuple):
    keys: list[str]
    places: np.ndarray  # a `Place` in each row
    files: list[Path]  # the copy comes last
    inputs: list[Path]  # whatever is derived from the contents holds until one of these changes
    lease: Lease  # of the copy


def _run(command: str, output: Any, where: str) -> None:
    if code := subprocess.run(
        command, shell=True, stdin=subprocess.DEVNULL, stdout=output
    ).returncode:
        raise UserError(f"{where}: the command {command!r} ended with status {code}")


class _Indexer:
    """Lists what there is to read at once, and reads it only if the cache has no index."""

    def __init__(self, paths: Paths, allow_pipes: bool) -> None:
        self._allow_pipes, self._referents = allow_pipes, Referents()
        self.commands: list[str] = []
        self.archives: list[Path | str] = []  # a string is a command
        self.scripts: list[Path] = []
        for path in paths if isinstance(paths, list | tuple) else [paths]:
            match = SPECIFIER.fullmatch(path) if isinstance(path, str) else None
            form, name = match.groups() if match else (None, path)
            if form == "ark" and str(name).rstrip().endswith("|"):
                self.archives.append(self._command(str(name), "the path"))
                continue
            for file in expand(name):
                is_script = form == "scp" if form else kind(file) == ".scp"
                (self.scripts if is_script else self.archives).append(file)
        for script in self.scripts:
            if lists_audio(script):
                read_wav_scp(script)  # which refuses a command by its line
                raise UserError(f"{script} lists audio, not features: it is for an AudioReader")
            self.commands += [command for *_, command in self._listed(script) if command]
        self.commands += [a for a in self.archives if isinstance(a, str)]
        self.files = self._referents.files + [a for a in self.archives if isinstance(a, Path)]
        counts = (self._counts_file(script) for script in self.scripts)
        self.inputs = [*self.scripts, *self.files, *filter(None, counts)]

    def _command(self, text: str, where: str) -> str:
        if self._allow_pipes is not True:
            raise UserError(
                f"{where} is a shell command, {text!r}. If you trust it, set allow_pipes to true"
            )
        return text.rstrip().removesuffix("|")

    @staticmethod
    def _counts_file(script: Path) -> Path | None:
        counts = script.with_name("utt2num_frames")
        return counts if script.name == "feats.scp" and counts.is_file() else None

    def _listed(self, script: Path) -> Iterator[tuple[str, Place, str | None]]:
        """A script's keys, with their places, and the command for one that is a pipe."""
        for number, line in lines(script):
            key, *rest = line.split(None, 1)
            if not rest or (match := _PLACE.fullmatch(rest[0])) is None:
                raise UserError(f"{script}, line {number}: expected KEY FILE:OFFSET, got {line!r}")
            name, offset, *bounds = match.groups()
            ranges: list[int] = []
            for low, high in (bounds[:2], bounds[2:]):
                if low is not None and int(high) < int(low):
                    raise UserError(f"{script}, line {number}: the range runs backwards")
                ranges += (0, -1) if low is None else (int(low), int(high) - int(low) + 1)
            if name.endswith("|"):
                yield key, Place(-1, 0, *ranges), self._command(name, f"{script}, line {number}")
            else:
                file = self._referents.number(name, script, number)
                yield key, Place(file, int(offset or 0), *ranges), None

    def _from_script(self, script: Path, copy: Path) -> Iterator[tuple[str, Place]]:
        counts = self._counts_file(script)
        pairs = (line.split() for _, line in lines(counts)) if counts else ()
        known = {pair[0]: int(pair[1]) for pair in pairs if pair[-1].isdecimal() and len(pair) == 2}
        for key, place, command in self._listed(script):
            if command is not None:
                with copy.open("ab") as output:
                    place = place._replace(offset=output.tell())
                    _run(command, output, f"{script}: {key!r}")
            elif key in known and place.rows == place.columns == -1:
                yield key, place._replace(rows=known[key], counted=known[key])
                continue
            file = copy if place.file < 0 else self.files[place.file]
            where = f"{file if command is None else script}: {key!r}"
            with file.open("rb") as stream:
                header = read_header(stream, place.offset, where)
            end = header.rows if place.rows < 0 else place.first_row + place.rows
            if (
                end > header.rows + _ROWS_PAST_THE_END
                or (place.rows > 0 and place.first_row >= header.rows)
                or place.first_column + place.columns > header.columns
            ):
                raise UserError(
                    f"{script}: {key!r} has {header.rows} rows of {header.columns}, and its range "
                    "goes beyond them"
                )
            yield key, place._replace(rows=min(end, header.rows) - place.first_row)

    def _from_archive(self, archive: Path | str, copy: Path) -> Iterator[tuple[str, Place]]:
        if isinstance(archive, Path) and not gzipped(archive):
            file = self.files.index(archive)
            for key, offset, header in entries(archive, archive):
                yield key, Place(file, offset, 0, header.rows)
            return
        with copy.open("ab") as output:
            start = output.tell()
            if isinstance(archive, str):
                _run(archive, output, "the path")
            else:
                try:
                    with gzip.open(archive) as stream:
                        shutil.copyfileobj(stream, output)
                except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                    raise UserError(f"{archive} is cut off, or is not gzipped") from error
        for key, offset, header in entries(copy, archive, start):
            yield key, Place(-1, offset, 0, header.rows)

    def _all(self, copy: Path) -> Iterator[tuple[str, Place]]:
        for script in self.scripts:
            yield from self._from_script(script, copy)
        for archive in self.archives:
            yield from self._from_archive(archive, copy)
            with copy.open("ab") as output:
                output.write(b"\n")  # a text archive's last line may lack it

    def prepare(self, folder: Path) -> dict[str, Any]:
        found = list(progress(self._all(folder / _COPY), "Indexing"))
        places = np.array([place for _, place in found], np.int64).reshape(-1, len(Place._fields))
        return {"keys": packed([key for key, _ in found]), "places": places}


def index_of(paths: Paths, allow_pipes: bool) -> Index:
    indexer = _Indexer(paths, allow_pipes)
    settings, inputs = list(map(str, indexer.archives)), indexer.inputs
    if indexer.commands:
        # What a command reads cannot be known, so it runs, and what it prints names the entry.
        with scratch_folder() as scratch:
            found = indexer.prepare(scratch)
            with (scratch / _COPY).open("rb") as copy:
                digest = hashlib.file_digest(copy, "sha256")
            digest.update(found["places"].tobytes())

            def keep(folder: Path) -> dict[str, Any]:
                (scratch / _COPY).rename(folder / _COPY)
                return found

            subject = [settings, str(Path.cwd())]
            arrays, folder = prepared("kaldi", subject, inputs, keep, digest.hexdigest())
        inputs = [*inputs, folder / _COPY]
    else:
        arrays, folder = prepared("kaldi", settings, inputs, indexer.prepare)
    files = [*indexer.files, folder / _COPY]
    return Index(unpacked(arrays["keys"]), arrays["places"], files, inputs, arrays.lease)
