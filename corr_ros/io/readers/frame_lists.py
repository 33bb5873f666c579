"""The stamps of a directory's images, from their names or from an index file."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from corr_ros.errors import FileFormatError, InputError
from corr_ros.io.files import list_files, read_text
from corr_ros.io.images.conversion import IMAGE_SUFFIXES
from corr_ros.io.messages.camera_info import NS_PER_S
from corr_ros.io.stamp_units import infer_ns_per_unit, parse_stated_unit
from corr_ros.io.tables import is_number, parse_number, read_table

MAX_STAMP_NS = 2**31 * 10**9 - 1  # the limit of a ROS header, in 2038

_DATE_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)([.,]\d+)?")
# Seconds with a fraction, milliseconds, microseconds and nanoseconds, in the years 2001 to 2033.
_UNIX_TIME_NAMES = [
    (re.compile(rf"(?<![0-9.])1{digits}(?![0-9])"), ns_per_unit)
    for digits, ns_per_unit in (
        (r"[0-9]{9}(?:\.[0-9]+|_[0-9]{9})", NS_PER_S),
        (r"[0-9]{12}(?:\.[0-9]+)?", 10**6),
        (r"[0-9]{15}", 10**3),
        (r"[0-9]{18}", 1),
    )
]
_MAX_HEADER_CHARACTERS = 1000  # searched for a column header


class FrameEntry(NamedTuple):
    stamp_ns: int
    file: Path


def list_image_files(directory: Path) -> list[Path]:
    return [file for file in list_files(directory) if file.suffix.lower() in IMAGE_SUFFIXES]


def list_frames_by_name(directory: Path, rate_hz: float) -> list[FrameEntry]:
    """List the images of `directory` in natural order, stamped at `rate_hz` unless their names
    contain Unix times.
    """
    files = list_image_files(directory)
    if all(re.fullmatch(r"[0-9]+\.[0-9]+", file.stem) for file in files):
        files.sort(key=lambda file: Decimal(file.stem))  # 0.15 comes before 0.2
    for pattern, ns_per_unit in _UNIX_TIME_NAMES:
        if all(len(pattern.findall(file.stem)) == 1 for file in files):
            stamps = (pattern.findall(file.stem)[0].replace("_", ".") for file in files)
            stamps_ns = [round(Decimal(stamp) * ns_per_unit) for stamp in stamps]
            if len(set(stamps_ns)) == len(files):  # otherwise the time is the recording's start
                return list(map(FrameEntry, stamps_ns, files))
    return [FrameEntry(round(i * NS_PER_S / rate_hz), file) for i, file in enumerate(files)]


def read_frame_index(index_path: Path, directory: Path, ns_per_unit: int) -> list[FrameEntry]:
    """Read rows of a stamp and a file name in `directory`, sorted by time.

    `ns_per_unit` is the default unit.
    """

    def parse_row(fields: list[str]) -> tuple[Decimal, Path]:
        names = [field for field in fields if field.lower().endswith(IMAGE_SUFFIXES)]
        stamps = [field for field in fields if is_number(field)]
        if len(names) != 1 or not stamps:
            raise FileFormatError(
                f"expected a stamp and an image's name, got {' '.join(fields)[:80]!r}"
            )
        file = directory / names[0].replace("\\", "/")
        stamp = file.stem if file.stem in stamps else stamps[0]
        if len(stamps) > 1 and file.stem not in stamps:
            raise FileFormatError(
                f"has several numbers ({', '.join(stamps[:3])}); keep only the stamp"
            )
        if ns_per_unit == 1 and not re.fullmatch(r"\+?\d+([.,]0*)?", stamp):
            _check_integer_stamp(stamp)
        return _parse_stamp(stamp), file

    stamps, files = zip(*read_table(index_path, parse_row), strict=True)
    frames = map(FrameEntry, _convert_stamps(index_path, stamps, ns_per_unit), files)
    return sorted(frames, key=lambda entry: entry.stamp_ns)


def list_frames_with_times(times_path: Path, directory: Path) -> list[FrameEntry]:
    """Stamp the images of `directory` from `times_path`, whose nth line is the time of image n, in
    seconds or as a date.
    """
    stamps, files = read_times(times_path), list_image_files(directory)
    if len(stamps) == len(files):
        return list(map(FrameEntry, stamps, files))
    if all(file.stem.isdecimal() and int(file.stem) < len(stamps) for file in files):
        return [FrameEntry(stamps[int(file.stem)], file) for file in files]
    raise FileFormatError(
        f"{times_path}: has {len(stamps)} times, but {directory} has {len(files)} images"
    )


def read_times(path: Path) -> list[int]:
    return _convert_stamps(path, read_table(path, _parse_time), NS_PER_S)


def _parse_time(fields: list[str]) -> Decimal:
    if date := _DATE_TIME.fullmatch(" ".join(fields)):
        moment = datetime.fromisoformat(f"{date[1]} {date[2]}").replace(tzinfo=timezone.utc)
        return _parse_stamp(f"{int(moment.timestamp())}{date[3] or ''}")
    if len(fields) != 1:
        raise FileFormatError(f"expected one time in seconds, got {' '.join(fields)[:80]!r}")
    return _parse_stamp(fields[0])


def _parse_stamp(text: str) -> Decimal:
    if not 0 <= (stamp := parse_number(text)) <= MAX_STAMP_NS:
        raise FileFormatError(f"{text} is not a time between 0 and the year 2038")
    return stamp


def _convert_stamps(path: Path, stamps: Sequence[Decimal], default_ns_per_unit: int) -> list[int]:
    lines = read_text(path)[:_MAX_HEADER_CHARACTERS].splitlines()
    comments = [
        line for line in lines if re.search("[a-z]", line.lower()) and not re.search(r"\d", line)
    ]
    stated_unit = parse_stated_unit(comments[-1]) if comments else None  # the column names
    try:
        ns_per_unit = infer_ns_per_unit(stamps, [default_ns_per_unit], stated_unit)
    except InputError as error:
        raise FileFormatError(f"{path}: {error}") from None
    if max(stamps) * ns_per_unit > MAX_STAMP_NS:
        raise FileFormatError(f"{path}: {max(stamps)} is not a time between 0 and the year 2038")
    return [round(stamp * ns_per_unit) for stamp in stamps]


def check_stamp_digits(stamp: str) -> None:
    """Reject a stamp that a spreadsheet rounded, such as 1.40364E+18."""
    if int(parse_number(stamp).as_tuple().exponent) > 0:
        raise FileFormatError(
            f"{stamp} has lost its last digits, as in a spreadsheet; use the original"
        )


def _check_integer_stamp(stamp: str) -> None:
    check_stamp_digits(stamp)
    if int(parse_number(stamp).as_tuple().exponent) < 0:
        raise FileFormatError(f"{stamp} is not an integer number of nanoseconds")
