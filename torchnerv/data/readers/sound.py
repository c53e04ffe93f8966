"""The samples of an audio file, also of one that cannot seek or does not state its length."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from torchnerv.data.readers.segments import Segment
from torchnerv.errors import UserError
from torchnerv.utils import extras

_SAMPLES_AT_ONCE = 2**20
_OVERSHOOT = 0.5  # seconds by which a segment may pass the end of its file, as in Kaldi
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's number of frames for a stream that states none
_LONGEST_OGG_PAGE = 2**20  # samples. A seek into the last page lands on other samples than asked.
_LONGEST_HEADER = {"CAF": 4096, "FLAC": 2**63, "OGG": 2**63, "WAV": 2**63, "WAVEX": 2**63}
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_TAGS = (b"TAG", b"ID3", b"APETAGEX")


@cache
def _forward_only() -> Any:
    class ForwardOnly(extras.require("soundfile", "audio").SoundFile):  # type: ignore[misc]
        """Keeps `soundfile` from seeking after each read, which many streams do not allow."""

        def seekable(self) -> bool:
            return False

    return ForwardOnly


def _unfinished_wave(stream: BinaryIO) -> tuple[int, Literal["big", "little"]] | None:
    """Return the place and the byte order of a WAV file's data size, if more samples follow.

    A recorder writes that size when it stops, or from time to time. In a finished file, only
    another chunk, a tag or padding comes after the samples.
    """
    head, length = stream.read(12), os.fstat(stream.fileno()).st_size
    if head[:4] not in (b"RIFF", b"RIFX") or head[8:] != b"WAVE":
        return None
    order: Literal["big", "little"] = "little" if head[:4] == b"RIFF" else "big"
    while len(chunk := stream.read(8)) == 8 and chunk[:4] != b"data":
        stream.seek((size := int.from_bytes(chunk[4:], order)) + size % 2, os.SEEK_CUR)
    start, size = stream.tell(), int.from_bytes(chunk[4:], order)
    if length < start + size + 8:
        return None
    stream.seek(start + size)
    after = stream.read(_SAMPLES_AT_ONCE)
    for rest in (after, after[size % 2 :]):  # not every writer pads a chunk to an even size
        fits = start + size + int.from_bytes(rest[4:8], order) <= length
        if rest.startswith(_TAGS) or (_CHUNK_NAME.match(rest) and fits):
            return None
    is_padding = size and len(after) < _SAMPLES_AT_ONCE and not any(after)
    return None if is_padding else (start - 4, order)


def _source(file: Path, stream: BinaryIO, stack: ExitStack) -> Any:
    """Return what libsndfile is to read: the file, or a view of it with a mended header."""
    if (unfinished := _unfinished_wave(stream)) is None:
        stream.seek(0)
        is_mp3 = file.suffix.lower() == ".mp3" and stream.read(3).startswith((b"ID3", b"\xff"))
        # An MP3 is read through the stream, whose position then shows what was left undecoded.
        # The others need their names, by which libsndfile knows formats without a header.
        stream.seek(0, os.SEEK_SET if is_mp3 else os.SEEK_END)
        return stream if is_mp3 else file
    view = stack.enter_context(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    if len(view) >= 2**32:
        raise UserError(f"{file} holds more samples than a WAV header can count: save it as RF64")
    for place in (4, unfinished[0]):
        view[place : place + 4] = (len(view) - place - 4).to_bytes(4, unfinished[1])
    return view


class Sound:
    """An open audio file, from `Sound.open`.

    Attributes:
        rate: Its samples per second.
        channels: Their number.
    """

    def __init__(self, file: Path, stack: ExitStack) -> None:
        self._file, self._stack, self._position = file, stack, 0
        self._start_decoding()
        decoder = self._decoder
        self.rate, self.channels = decoder.samplerate, decoder.channels
        if not decoder.frames and file.stat().st_size > _LONGEST_HEADER.get(decoder.format, 512):
            raise UserError(
                f"{file} has contents, but its header counts no samples, as when a recorder does "
                "not finish: repair it in an audio editor, or leave it out"
            )

    def _start_decoding(self) -> None:
        self._stream = self._stack.enter_context(self._file.open("rb", buffering=0))
        source = _source(self._file, self._stream, self._stack)
        self._decoder = self._stack.enter_context(_forward_only()(source))

    @classmethod
    @contextmanager
    def open(cls, file: Path) -> Iterator["Sound"]:
        """Open a file. Within the `with` block, a failure to decode it raises `UserError`."""
        soundfile = extras.require("soundfile", "audio")
        try:
            with ExitStack() as stack:
                yield cls(file, stack)
        except (soundfile.SoundFileError, PermissionError) as error:
            cause = getattr(error, "error_string", error)
            raise UserError(f"{file} cannot be read as audio: {cause}") from error

    def _read(self, stop: int) -> Iterator[np.ndarray]:
        """Yield `[samples, channels]` in parts, up to the sample `stop` or the end of the file."""
        stop = min(stop, self._decoder.frames)
        while (count := min(stop - self._position, _SAMPLES_AT_ONCE)) > 0:
            if not len(part := self._decoder.read(count, "float32", always_2d=True)):
                return
            self._position += len(part)
            yield part

    def _go_to(self, start: int) -> None:
        """Seek as near as the format does exactly, and decode the rest of the way."""
        soundfile, decoder = extras.require("soundfile", "audio"), self._decoder
        last = decoder.frames - (_LONGEST_OGG_PAGE if decoder.format == "OGG" else 0)
        if (near := min(start, last)) > 0:
            try:
                self._position = decoder.seek(near)
            except soundfile.SoundFileError:  # the decoder is of no use after that
                self._start_decoding()
        for _ in self._read(start):
            pass

    def _require_whole_mp3(self) -> None:
        """Without an index, an MP3's length is a guess, at which libsndfile stops decoding."""
        following = self._stream.read(4096)
        if len(following) == 4096 and following[0] == 0xFF and following[1] >= 0xE0:
            raise UserError(
                f"{self._file} is an MP3 without a header that gives its length, and only its "
                "start can be decoded: convert it to WAV or FLAC"
            )

    def length(self) -> int:
        """Return the header's count of samples. A stream without one is read to its end for it."""
        frames = self._decoder.frames
        return sum(map(len, self._read(frames))) if frames == _UNKNOWN_LENGTH else frames

    def samples(self, segment: Segment) -> Iterator[np.ndarray]:
        """Yield what `frames` does, with the channels averaged."""
        return (part.mean(1) for part in self.frames(segment))

    def frames(self, segment: Segment) -> Iterator[np.ndarray]:
        """Yield a segment's `[samples, channels]` in parts. Call it once.

        Raises:
            UserError: The segment passes the end of the file.
        """
        offset, duration, frames = segment.offset, segment.duration, self._decoder.frames
        start = round(min(offset * self.rate, _UNKNOWN_LENGTH))
        stop = frames
        if duration is not None and offset + duration + segment.rounding < frames / self.rate:
            stop = start + round(duration * self.rate)
        self._go_to(start)
        yield from self._read(stop)
        if self._position == frames and self._decoder.format == "MP3":
            self._require_whole_mp3()
        length, end = self._position / self.rate, offset + (duration or 0)
        starts_too_late = offset and self._position <= start
        if starts_too_late or ((offset or segment.must_fit) and end > length + _OVERSHOOT):
            to = "" if duration is None else f" to {end:g} s"
            raise UserError(
                f"the segment from {offset:g} s{to} passes the end of {self._file}, which is "
                f"{length:g} s long. Times are in seconds within that file: give the columns "
                "other names if they mean something else"
            )
