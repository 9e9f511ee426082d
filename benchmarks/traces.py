"""Reads request traces: Mooncake's JSON lines and Azure's CSV, or either one saved in the other's form."""

import csv
import json
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dateutil import parser as dates

from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.traffic import Conversation, Piece, Turn, synthetic
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line

T = TypeVar("T")

HASHED_TOKENS = 512
"""What each of Mooncake's `hash_ids` stands for."""
_AZURE = "timestamp", "contexttokens", "generatedtokens"
_MOONCAKE = "timestamp", "inputlength", "outputlength"
_EXPECTED = "TIMESTAMP, ContextTokens and GeneratedTokens, or timestamp, input_length and output_length"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3})*")  # noqa: RUF001
_REMARK = re.compile(r"^(#+ |//|```)(?!\W*timestamp).*", re.MULTILINE | re.IGNORECASE)
_SECONDS = re.compile(r"\d:\d\d:\d\d")

Fields = dict[str, Any]


class _BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class _Row(NamedTuple):
    line: int
    times: tuple[float, ...]
    """Under each order of year, month and day that its spelling allows."""
    input_tokens: int
    output_tokens: int
    hash_ids: list[int]


def traffic_for(settings: TrafficSettings, by_default: int = 1) -> list[Conversation]:
    """`by_default` is how many synthetic requests to make, unless the settings say."""
    if settings.trace is None:
        return synthetic(settings, by_default)
    try:
        rows = [_row(line, fields) for line, fields in _records(read_text(Path(settings.trace), "replace"))]
        _check_dates(rows)
    except OSError as error:
        raise StartupError(f"cannot read {settings.trace} ({first_line(error)}); check --trace") from None
    except _BadLine as error:
        raise StartupError(f"{settings.trace}, {error}") from None
    if not rows:
        raise StartupError(f"{settings.trace} has no requests; it needs rows of {_EXPECTED}")
    rows = sorted(rows, key=lambda row: row.times[0])[: settings.requests]
    return [
        Conversation(round(row.times[0] - rows[0].times[0], 6) * settings.time_scale, (_turn(row, number, settings),))
        for number, row in enumerate(rows)
    ]


def _turn(row: _Row, number: int, settings: TrafficSettings) -> Turn:
    def scaled(tokens: int) -> int:
        return round(tokens * settings.length_scale)

    length, pieces, start = max(1, scaled(row.input_tokens)), [], 0
    for index, hash_id in enumerate(row.hash_ids, 1):
        end = min(length, scaled(index * HASHED_TOKENS))
        pieces.append(Piece(f"hash {hash_id}", end - start))
        start = end
    return Turn((*pieces, Piece(str(number), length - start)), max(1, scaled(row.output_tokens)))


def _records(text: str) -> Iterator[tuple[int, Fields]]:
    text = _REMARK.sub("", re.sub(r"\r\n?", "\n", text))
    return _json_records(text) if re.search(r"^[ \t\[]*\{", text, re.MULTILINE) else _table_records(text)


def _name(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _json_records(text: str) -> Iterator[tuple[int, Fields]]:
    """Objects one after another, whether on lines of their own or in a list."""
    decoder, between, at, line = json.JSONDecoder(), re.compile(r"[^\s,\[\]\x1a]"), 0, 1
    counted = 0
    while found := between.search(text, at):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            record, at = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise _BadLine(line, f"this is not JSON ({getattr(error, 'msg', 'too large')}); correct it") from None
        if not isinstance(record, dict):
            raise _BadLine(line, "this is not a JSON object; correct it")
        yield line, {_name(key): value for key, value in record.items()}


def _table_records(text: str) -> Iterator[tuple[int, Fields]]:
    """The header is the first line that has the right names, and it shows what the separator is."""
    lines = text.split("\n")
    for skipped, line in enumerate(lines):
        for separator in ",;\t| ":
            names = [_name(cell) for cell in line.split(separator) if cell or separator != " "]
            if set(_AZURE) <= set(names) or set(_MOONCAKE) <= set(names):
                return _cells(lines[skipped + 1 :], skipped + 1, separator, names)
    if text.strip():
        raise _BadLine(1, f"neither this line nor a later one is a header with {_EXPECTED}")
    return iter(())


def _cells(lines: list[str], skipped: int, separator: str, names: list[str]) -> Iterator[tuple[int, Fields]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=False)
    line = skipped
    try:
        for cells in reader:
            cells, line = [cell.strip().strip("\x1a") for cell in cells], line + 1
            if line != skipped + reader.line_num:
                raise _BadLine(line, "a quote is not closed on this line; close it")
            if any(cells[len(names) :]):
                raise _BadLine(
                    line, f"it has more cells than the header's {len(names)}; quote those with {separator!r}"
                )
            if any(cells) and list(map(_name, cells)) != names:
                yield line, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise _BadLine(skipped + reader.line_num, f"this is not CSV ({error}); correct it") from None


def _row(line: int, fields: Fields) -> _Row:
    def value(name: str, read: Callable[[str], T], wanted: str) -> T:
        if (given := fields.get(name)) in (None, ""):
            raise _BadLine(line, f"it has no {name}; a row needs {_EXPECTED}")
        try:
            return read(
                f"{given:f}" if isinstance(given, float) else given if isinstance(given, str) else json.dumps(given)
            )
        except (ValueError, OverflowError):
            raise _BadLine(line, f"{name} is {given!r:.60}; write {wanted}") from None

    is_azure = _AZURE[1] in fields
    _, *lengths = _AZURE if is_azure else _MOONCAKE
    if is_azure or ":" in str(fields.get("timestamp")):
        times = value("timestamp", _moment, "a date and a time with seconds, such as 2023-11-16 18:15:46.68")
    else:
        times = (value("timestamp", _number, "milliseconds in full, with no separators") / 1000,)
    inputs, outputs = (value(name, _count, "a whole number of tokens, with no separators") for name in lengths)
    hash_ids = value("hashids", _ids, "a list of whole numbers") if fields.get("hashids") not in (None, "") else []
    return _Row(line, times, inputs, outputs, hash_ids)


def _number(text: str) -> float:
    """`1.500` could be thousands or decimals, and `1.7E+12` has lost its last digits."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}|.*[eE].*", text):
        raise ValueError
    if (
        not 0
        <= (number := float(re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text.replace(",", ".")))
        < 1e15
    ):
        raise ValueError
    return number


def _count(text: str) -> int:
    """No count has a fraction, so here only `.000` could be either."""
    is_grouped = _GROUPED.fullmatch(text) and not re.fullmatch(r"\d+[.,]000", text)
    number = float(re.sub(r"\D", "", text)) if is_grouped else _number(text)
    if not number.is_integer() or number > 1e8:
        raise ValueError
    return int(number)


def _ids(text: str) -> list[int]:
    return [int(float(item.strip("\"'"))) for item in re.findall(r"[^\s,;\[\]]+", text)]


def _moment(text: str) -> tuple[float, ...]:
    """A spreadsheet often saves a time without its date or its seconds, and then the order of arrivals is lost."""
    if not _SECONDS.search(text) or len(re.findall(r"[^\W_]+", _SECONDS.split(text)[0])) < 2:
        raise ValueError
    try:
        readings = [datetime.fromisoformat(text)]
    except ValueError:
        spec = [(False, False)] + [(True, False), (False, True)] * bool(re.match(r"\d\d?\D", text))
        with warnings.catch_warnings(action="ignore"):  # a zone's name is unknown, but the same in every row
            readings = [dates.parse(text, dayfirst=day, yearfirst=year) for day, year in spec]
    return tuple(each.replace(tzinfo=each.tzinfo or UTC).timestamp() for each in readings)


def _check_dates(rows: list[_Row]) -> None:
    """The order of day, month and year matters only if it changes the time between rows."""
    for row in rows:
        spans = [time - first for time, first in zip(row.times * 3, rows[0].times * 3, strict=False)]
        if max(spans) - min(spans) > 1:
            raise _BadLine(row.line, "its date could be read in more than one order; write dates as 2023-11-16")
