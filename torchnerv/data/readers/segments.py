"""The part of a recording that a manifest's row picks, under the names that tools give to times."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from torchnerv.errors import UserError

_ROLES = {
    **dict.fromkeys(("offset", "start", "begin", "onset", "tmin", "xmin"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "tmax", "xmax"), "end"),
    **dict.fromkeys(("duration", "dur"), "duration"),
}
_PER_SECOND = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1000),
    **dict.fromkeys(("us", "usec", "micros", "microseconds"), 10**6),
}
_COUNTS = ("sample", "samples", "frame", "frames", "index", "idx")
_NAME = re.compile(
    rf"(?:segment|seg|time|t|(?P<count>sample|frame))?(?P<role>{'|'.join(_ROLES)})(?:time|timestamp)?"
    rf"(?:in)?(?P<unit>{'|'.join([*_PER_SECOND, *_COUNTS])})"
)
_PREFIX = re.compile(r"\W*(?:audio|clip|event|speech|utterance|utt|word)", re.IGNORECASE)
_LENGTH = re.compile(r"length|len", re.IGNORECASE)
_CLOCK = re.compile(r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?|\.\d+)")  # 1:30 may be hours and minutes
_AGREEMENT = 0.05  # seconds by which a duration may differ from the end less the start


class Segment(NamedTuple):
    """A stretch of a recording, in seconds.

    Attributes:
        duration: None runs to the end of the file.
        must_fit: Passing the file's end is an error even from 0, where it could mean "all of it".
        rounding: A file that is longer by no more than this is read whole.
    """

    offset: float = 0.0
    duration: float | None = None
    must_fit: bool = False
    rounding: float = 0.0


class TimeName(NamedTuple):
    """What the name of a column or field says."""

    word: str  # a key of `_ROLES`
    per_second: int | None  # None for samples or frames


@lru_cache(1024)
def time_name(name: str) -> TimeName | None:
    """Recognise a name such as `offset`, `Start Time (s)` or `end_ms`."""
    if (match := _NAME.fullmatch(re.sub(r"[\W_]+", "", name.lower()))) is None:
        return None
    return TimeName(match["role"], None if match["count"] else _PER_SECOND.get(match["unit"]))


@lru_cache(64)
def _time_names(names: tuple[str, ...]) -> dict[str, TimeName]:
    def recognised(spellings: Iterable[str], *roles: str) -> dict[str, TimeName]:
        found = zip(names, map(time_name, spellings), strict=True)
        return {name: time for name, time in found if time and _ROLES[time.word] in roles}

    found = recognised(names, "start", "end", "duration")
    if not recognised(names, "start", "end"):
        bare = [_PREFIX.sub("", name, 1) if _PREFIX.match(name) else name for name in names]
        if recognised(bare, "start"):
            found = recognised(bare, "start", "end", *([] if found else ["duration"])) | found
    if [_ROLES[time.word] for time in found.values()] == ["start"]:
        found |= recognised((_LENGTH.sub("duration", name) for name in names), "duration")
    return found


def time_names(names: Iterable[str]) -> dict[str, TimeName]:
    """Return those of a row's names that give its segment.

    Names such as `clip_start` and `length` may describe something else. They count only where no
    plainer name says the same, and a length only beside a start.
    """
    return _time_names(tuple(names))


def seconds(value: object, name: str, where: str) -> float:
    """Return a time that a manifest gives as a number, or as text such as `1.5` or `0:01:30.5`."""
    text = str(value).strip()
    try:
        if _CLOCK.fullmatch(text):
            text = str(sum(Decimal(x) * 60**i for i, x in enumerate(text.split(":")[::-1])))
        if 0 <= (time := float(text)) < math.inf:
            return time
    except ValueError:
        pass
    raise UserError(
        f"{where}: {name} is {value!r}, not a number of seconds from 0 up or a time like 0:01:30.5"
    )


def _times(fields: Mapping[str, object], where: str) -> dict[str, float]:
    """Return those of `"start"`, `"end"` and `"duration"` that a row gives, in seconds."""
    names = time_names(fields)
    has_onset = any(found.word == "onset" for found in names.values())  # its `offset` is the end
    times: dict[str, tuple[str, float]] = {}
    counted: dict[str, str] = {}
    for name, (word, per_second) in names.items():
        role = "end" if word == "offset" and has_onset else _ROLES[word]
        if per_second is None:
            counted[role] = name
            continue
        if role == "end" and re.fullmatch(r"-1(\.0*)?", str(fields[name])):
            continue  # Kaldi's way to say "the recording's end"
        time = seconds(fields[name], name, where) / per_second
        other, known = times.setdefault(role, (name, time))
        if abs(known - time) > _AGREEMENT:
            raise UserError(f"{where}: {other} and {name} give two {role}s: keep one of them")
    if needed := counted.keys() - times.keys() - (set() if "start" in times else {"duration"}):
        raise UserError(
            f"{where}: {counted[min(needed)]} is not in seconds: give start and end in seconds, or "
            "rename it if the whole file is meant"
        )
    return {role: time for role, (_, time) in times.items()}


def segment_of(fields: Mapping[str, object], where: str) -> Segment:
    """Return the segment that a row's start, and its end or its duration, pick.

    Args:
        fields: The row's values that are not empty, by their names. Other names are passed over.
        where: The manifest and the line, for messages.
    """
    times = _times(fields, where)
    offset, duration = times.get("start", 0.0), times.get("duration")
    if "end" not in times:
        if offset and duration == 0:
            raise UserError(f"{where}: duration is 0: leave it out to read to the end of the file")
        return Segment(offset, duration or None)  # tools write 0 for a length they do not know
    end = times["end"]
    if end <= offset:
        raise UserError(f"{where}: the end, {end:g}, is not after the start, {offset:g}")
    if duration and abs(offset + duration - end) > _AGREEMENT:
        raise UserError(
            f"{where}: from {offset:g} to {end:g} is not the duration, {duration:g}: give all "
            "times in seconds, and only one of end and duration"
        )
    return Segment(offset, end - offset, must_fit=True)


def key_of(path: str, segment: Segment) -> str:
    """Return `PATH@OFFSET`, or the path alone for a segment that starts at 0."""
    return f"{path}@{segment.offset}" if segment.offset else path
