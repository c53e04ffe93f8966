"""Kaldi's `wav.scp`, a list of ids and audio files, and the `segments` file beside it."""

import re
from dataclasses import replace
from pathlib import Path

from torchnerv.data.readers.files import Referents, lines
from torchnerv.data.readers.recording import Recording
from torchnerv.data.readers.segments import segment_of
from torchnerv.errors import UserError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".m4a")

_AUDIO_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"fLaC", b"OggS", b"NIST", b"FORM", b".snd", b"ID3")
_IN_AN_ARCHIVE = re.compile(r"(.+):(\d+)")


def _is_command(entry: str) -> bool:
    return entry.endswith("|") or entry.startswith("|")


def _named_as_audio(script: Path) -> bool:
    words = re.split(r"[\W_]+", script.name.lower())
    return "wav" in words and "feats" not in words


def _holds_audio(entry: str, script: Path) -> bool | None:
    """Look at the first bytes of what a line names. Return None if there is no such file."""
    name, offset = match.groups() if (match := _IN_AN_ARCHIVE.fullmatch(entry)) else (entry, 0)
    referents = Referents()
    try:
        referents.number(name, script, 0)
    except UserError:
        return None
    with referents.files[0].open("rb") as stream:
        stream.seek(min(int(offset), referents.files[0].stat().st_size))
        return stream.read(4).startswith(_AUDIO_MAGIC)


def lists_audio(script: Path) -> bool:
    """Tell a `wav.scp` from a script of features, without running anything.

    The first file that it names decides. Where that cannot be seen, the script's own name does.
    """
    for _, line in lines(script):
        if _is_command(entry := line.split(None, 1)[-1]):
            if _named_as_audio(script):
                return True
        elif entry.lower().endswith(AUDIO_SUFFIXES):
            return True
        elif entry.endswith("]"):  # a range of frames, in Kaldi's or HTK's spelling
            return False
        elif (found := _holds_audio(entry, script)) is not None:
            return found
        else:
            break
    return _named_as_audio(script)


def segments_of(script: Path) -> Path | None:
    """Return the file that cuts a script's recordings into utterances, if there is one."""
    segments = script.with_name("segments")
    own = script.name.lower().removesuffix(".gz") == "wav.scp"
    return segments if own and segments.is_file() else None


def _whole_recordings(script: Path) -> dict[str, Recording]:
    recordings: dict[str, Recording] = {}
    referents = Referents()
    for number, line in lines(script):
        where, (key, *rest) = f"{script}, line {number}", line.split(None, 1)
        if not rest:
            raise UserError(f"{where}: expected KEY FILE, got {line[:100]!r}")
        if _is_command(entry := rest[0]):
            raise UserError(
                f"{where} is a shell command, {entry[:100]!r}. Those of a wav.scp are never run, "
                "even with allow_pipes: convert the audio, and list the files"
            )
        if _IN_AN_ARCHIVE.fullmatch(entry):
            raise UserError(f"{where}: {entry!r} lies in an archive: list plain audio files")
        if key in recordings:
            raise UserError(f"{where}: the key {key!r} comes twice")
        place = referents.number(entry, script, number)
        recordings[key] = Recording(key, referents.files[place], None, None, where=where)
    return recordings


def _segment(line: str, where: str, recordings: dict[str, Recording]) -> Recording:
    if len(words := line.split()) != 4:
        raise UserError(
            f"{where}: expected KEY RECORDING START END and no channel, got {line[:100]!r}"
        )
    key, name, start, end = words
    if name not in recordings:
        raise UserError(f"{where}: wav.scp has no recording {name!r}")
    segment = segment_of({"start": start, "end": end}, where)._replace(must_fit=False)
    return replace(recordings[name], key=key, segment=segment, where=where)


def read_wav_scp(script: Path) -> list[Recording]:
    """Read the utterances of a `wav.scp`, which have no labels. A command is refused, never run."""
    recordings = _whole_recordings(script)
    if (segments := segments_of(script)) is None:
        return list(recordings.values())
    cut = [_segment(line, f"{segments}, line {n}", recordings) for n, line in lines(segments)]
    if not cut:
        raise UserError(f"{segments} is empty: delete it to read the recordings whole")
    return cut
