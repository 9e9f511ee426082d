"""Reads request traces for replay: Mooncake's JSON lines and Azure's CSV, or either one saved in the other's form.

A CSV file may be as Excel or LibreOffice saves it. A value that could be read in two ways is refused, with its line.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.traffic import Conversation, Piece, Turn, synthetic
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line

T = TypeVar("T")

HASHED_TOKENS = 512
"""The number of prompt tokens that each of Mooncake's `hash_ids` stands for."""
_AZURE = "timestamp", "contexttokens", "generatedtokens"
_MOONCAKE = "timestamp", "inputlength", "outputlength"
_EXPECTED = "TIMESTAMP, ContextTokens and GeneratedTokens, or timestamp, input_length and output_length"
_DELIMITERS = ",;\t|"
_DATE_AND_TIME = re.compile(r"(?P<date>\S+)[ T](?P<time>\d\d?:\d\d:\d\d)(?P<fraction>[.,]\d+)?(?P<suffix>.*)")
_DATE_ORDERS = "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%y/%m/%d", "%m/%d/%y", "%d/%m/%y"
"""The orders in which spreadsheets write dates, with slashes, dots or hyphens. The first is ISO 8601's."""

Fields = dict[str, Any]


class _BadRow(Exception):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")


class _Row(NamedTuple):
    place: str
    """Where the row is in the file, such as "line 3"."""
    times: dict[str, float]
    """The arrival time in seconds, under each of `_DATE_ORDERS` that fits the timestamp."""
    input_tokens: int
    output_tokens: int
    hash_ids: list[int]


def traffic_for(settings: TrafficSettings, default_requests: int = 1) -> list[Conversation]:
    """The requests of the trace that the settings name, or synthetic requests if they name none."""
    if settings.trace is None:
        return synthetic(settings, default_requests)
    try:
        rows = [_parse_row(place, fields) for place, fields in _records(read_text(Path(settings.trace)))]
        if not rows:
            raise StartupError(f"{settings.trace} has no requests; it needs rows of {_EXPECTED}")
        order = _date_order(rows)
    except OSError as error:
        raise StartupError(f"cannot read {settings.trace} ({first_line(error)}); check --trace") from None
    except _BadRow as error:
        raise StartupError(f"{settings.trace}, {error}") from None
    rows = sorted(rows, key=lambda row: row.times[order])[: settings.requests]
    start = rows[0].times[order]
    return [
        Conversation(round(row.times[order] - start, 6) * settings.time_scale, (_turn(row, number, settings),))
        for number, row in enumerate(rows)
    ]


def _turn(row: _Row, number: int, settings: TrafficSettings) -> Turn:
    def scaled(tokens: int) -> int:
        return round(tokens * settings.length_scale)

    length = max(1, scaled(row.input_tokens))
    pieces, start = [], 0
    for index, hash_id in enumerate(row.hash_ids, 1):
        end = min(length, scaled(index * HASHED_TOKENS))
        pieces.append(Piece(f"hash {hash_id}", end - start))
        start = end
    return Turn((*pieces, Piece(str(number), length - start)), max(1, scaled(row.output_tokens)))


def _records(text: str) -> Iterator[tuple[str, Fields]]:
    """Yields the place and the fields of each row, from a JSON list, JSON lines or CSV."""
    lines = re.split(r"\r\n?|\n", text)
    if re.match(r"\s*\[\s*[{\]]", text):
        for number, item in enumerate(_parse_json(text, first_line_number=1), 1):
            yield _json_record(f"item {number}", item)
    elif re.search(r"^[ \t]*\{", text, re.MULTILINE):
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _json_record(f"line {number}", _parse_json(line, number))
    elif text.strip():
        yield from _csv_records(lines)


def _field_name(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _parse_json(text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line_number + getattr(error, "lineno", 1) - 1
        problem = f"this is not JSON ({getattr(error, 'msg', 'too large')})"
        raise _BadRow(f"line {line}", f"{problem}; give one object on each line, or one list, and no comment") from None


def _json_record(place: str, record: object) -> tuple[str, Fields]:
    if not isinstance(record, dict):
        raise _BadRow(place, "this is not a JSON object; correct it")
    return place, {_field_name(key): value for key, value in record.items()}


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, the delimiter and the field names. Title rows may come before the header."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            names = [_field_name(cell) for cell in line.split(delimiter)]
            if set(_AZURE) <= set(names) or set(_MOONCAKE) <= set(names):
                return number, delimiter, names
    problem = f"neither this line nor a later one is a header with {_EXPECTED}"
    raise _BadRow("line 1", f"{problem}, separated by commas, semicolons, tabs or bars")


def _csv_records(lines: list[str]) -> Iterator[tuple[str, Fields]]:
    header_line, delimiter, names = _find_header(lines)
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    try:
        for number, row in enumerate(reader, 1):
            place, cells = f"line {header_line + number}", [cell.strip() for cell in row]
            if number != reader.line_num:
                raise _BadRow(place, "a quote is not closed on this line; close it")
            if any(cells[len(names) :]):
                problem = f"it has more cells than the header's {len(names)}"
                raise _BadRow(place, f"{problem}; quote those with {delimiter!r}")
            if any(cells):
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise _BadRow(f"line {header_line + reader.line_num}", f"this is not CSV ({error}); correct it") from None


def _parse_row(place: str, fields: Fields) -> _Row:
    def value(name: str, parse: Callable[[str], T], expected: str) -> T:
        given = fields.get(name)
        if given in (None, ""):
            raise _BadRow(place, f"it has no {name}; a row needs {_EXPECTED}")
        try:
            return parse(f"{given:f}" if isinstance(given, float) else str(given))
        except (ValueError, OverflowError):
            raise _BadRow(place, f"{name} is {given!r:.60}; write {expected}") from None

    is_azure = "contexttokens" in fields
    if is_azure or ":" in str(fields.get("timestamp")):
        times = value("timestamp", _parse_date_and_time, "a date and a time with seconds, as in 2023-11-16 18:15:46.68")
    else:
        milliseconds = value("timestamp", _parse_number, "milliseconds in full, with no thousands separator")
        times = {_DATE_ORDERS[0]: milliseconds / 1000}
    _, input_name, output_name = _AZURE if is_azure else _MOONCAKE
    expected = "a whole number of tokens in full, with no thousands separator"
    input_tokens, output_tokens = value(input_name, _parse_count, expected), value(output_name, _parse_count, expected)
    hash_ids = []
    if fields.get("hashids") not in (None, ""):
        hash_ids = value("hashids", _parse_ids, "a list of whole numbers")
    return _Row(place, times, input_tokens, output_tokens, hash_ids)


def _parse_number(text: str) -> float:
    """Takes a decimal point or comma. It refuses `1.500`, which may be 1500, and `1.7E+12`, which has lost digits.

    A round number such as `1e+05` has lost none: R and others write that form only where it is the shorter one.
    """
    if match := re.fullmatch(r"\d(?:\.(\d{1,15}))?([Ee])\+?(\d\d?)", text):
        decimals, letter, exponent = len(match[1] or ""), match[2], int(match[3])
        is_round = decimals == 0 or (letter == "e" and decimals <= 2 and len(text) <= exponent)
        if exponent <= decimals or (is_round and exponent < 12):
            return float(text)
    if not re.fullmatch(r"\d{1,15}([.,]\d+)?", text) or re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError
    return float(text.replace(",", "."))


def _parse_count(text: str) -> int:
    number = _parse_number(text)
    if not number.is_integer() or number > 1e8:
        raise ValueError
    return int(number)


def _parse_ids(text: str) -> list[int]:
    return [int(item.removesuffix(".0")) for item in re.findall(r"""[^\s,;'"\[\]]+""", text)]


def _parse_date_and_time(text: str) -> dict[str, float]:
    """Returns the Unix time under each order of day, month and year that fits. A time with no zone counts as UTC.

    A spreadsheet often saves a time without its date or its seconds. That loses the order of arrivals, so it is
    refused.
    """
    parts = _DATE_AND_TIME.fullmatch(text)
    if not parts:
        raise ValueError
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return {_DATE_ORDERS[0]: moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()}
    date = re.sub(r"[.-]", "/", parts["date"])
    am_or_pm = parts["suffix"].strip()
    clock = "%I:%M:%S%p" if am_or_pm else "%H:%M:%S"
    fraction = float((parts["fraction"] or "0").replace(",", "."))
    times = {}
    for order in _DATE_ORDERS:
        with suppress(ValueError):
            moment = datetime.strptime(f"{date} {parts['time']}{am_or_pm}", f"{order} {clock}")
            times[order] = moment.replace(tzinfo=UTC).timestamp() + fraction
    if not times:
        raise ValueError
    return times


def _date_order(rows: list[_Row]) -> str:
    """Returns an order of day, month and year that fits every row.

    Several may fit, as long as they agree on the time between the rows.
    """
    first, orders = rows[0], list(rows[0].times)
    for row in rows:
        orders = [order for order in orders if order in row.times]
        if not orders:
            raise _BadRow(row.place, "its date is in another order than those before it; write dates as 2023-11-16")
    for row in rows:
        spans = [row.times[order] - first.times[order] for order in orders]
        if max(spans) - min(spans) > 1:
            raise _BadRow(row.place, "its date could be read in more than one order; write dates as 2023-11-16")
    return orders[0]
