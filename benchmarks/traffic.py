"""What is asked, and when. The same traffic loads a server or a simulation."""

import math
import random
from bisect import bisect_left
from collections.abc import Iterable
from hashlib import shake_128
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from baton.benchmarks.settings import TrafficSettings
from baton.runtime.startup import StartupError

_WORDS = """
apple autumn baby bank bear bed bell bird blue boat bone box bread bridge brother cake camp castle cat chair cheese
child church circle clock cloud coast coffee cold corn cotton desert dinner doctor dog dream dress earth egg engine
evening farm field fire fish flag floor flower forest fox fruit garden gate glass gold grass green hair harbor hat
heart hill horse ice iron island king kitchen lake lamp leaf letter light lion map market milk mirror moon mountain
music needle north ocean oil orange paper park pen picture plane queen rain red ring river road rock roof salt sand
sea sheep ship silver sister sky snow song spring star stone storm street sugar summer sun table tea tower town train
tree valley village wall wheel wind window
""".split()  # noqa: SIM905
_SPELLED = [f" {_WORDS[byte % len(_WORDS)]}" for byte in range(256)]
"""With its space, each is one token in common tokenizers. So lengths come out right with no tokenizer at hand."""


class Piece(NamedTuple):
    """A stretch of a prompt. Within a run, pieces with one key begin with the same tokens."""

    key: str
    length: int


class Turn(NamedTuple):
    pieces: tuple[Piece, ...]
    output_tokens: int


class Conversation(NamedTuple):
    at: float
    """Seconds from the start of the run."""
    turns: tuple[Turn, ...]

    @property
    def lengths(self) -> list[int]:
        """At the end of each turn."""
        return list(accumulate(sum(piece.length for piece in pieces) + answer for pieces, answer in self.turns))


def tokens_of(pieces: Iterable[Piece], salt: str) -> bytes:
    return b"".join(shake_128(f"{salt} {key}".encode()).digest(length) for key, length in pieces)


def text_of(pieces: Iterable[Piece], salt: str) -> str:
    return "".join([_SPELLED[byte] for byte in tokens_of(pieces, salt)])


def synthetic(settings: TrafficSettings, default_requests: int = 1) -> list[Conversation]:
    """At about one arrival a second."""
    rng, keys, spread = random.Random(settings.seed), count(), settings.length_spread

    def around(length: int) -> int:
        return max(1, round(length * rng.uniform(1 - spread, 1 + spread)))

    def turn(is_first: bool) -> Turn:
        prefix = Piece(f"prefix {rng.randrange(settings.prefixes)}", settings.prefix_tokens * is_first)
        return Turn((prefix, Piece(str(next(keys)), around(settings.input_tokens))), around(settings.output_tokens))

    shape, total = settings.burstiness, settings.requests or default_requests
    times = accumulate([rng.gammavariate(shape, 1 / shape) for _ in range(total - 1)], initial=0.0)
    return [Conversation(at, tuple(turn(number == 0) for number in range(settings.turns))) for at in times]


def rate_of(traffic: list[Conversation]) -> float | None:
    return (len(traffic) - 1) / traffic[-1].at if traffic[-1].at else None


def at_rate(traffic: list[Conversation], rate: float) -> list[Conversation]:
    """The same pattern of arrivals, faster or slower."""
    if (own := rate_of(traffic)) is None:
        raise StartupError("these requests all arrive at one moment, so they have no rate; raise --requests")
    return [each._replace(at=each.at * own / rate) for each in traffic]


def swung(traffic: list[Conversation], ratio: float) -> list[Conversation]:
    """The same requests in the same time, with their rate rising smoothly by this factor and falling again."""
    grid = np.linspace(0, 1, 1001)
    due = np.cumsum(ratio ** -(np.cos(2 * math.pi * grid) / 2))
    length = traffic[-1].at
    times = np.interp([each.at for each in traffic], length * (due - due[0]) / (due[-1] - due[0]), length * grid)
    return [each._replace(at=at) for each, at in zip(traffic, times.tolist(), strict=True)]


def _counts(traffic: list[Conversation], seconds: float) -> list[int]:
    """Of the arrivals in that time from each one on, as far as the traffic lasts."""
    times = [each.at for each in traffic]
    return [bisect_left(times, at + seconds) - first for first, at in enumerate(times) if at + seconds <= times[-1]]


def rates_over(traffic: list[Conversation], seconds: float) -> list[float]:
    return [number / seconds for number in _counts(traffic, seconds)]


def busiest(traffic: list[Conversation], seconds: float) -> list[Conversation]:
    counts = _counts(traffic, seconds)
    first = counts.index(max(counts))
    return [each._replace(at=each.at - traffic[first].at) for each in traffic[first : first + counts[first]]]


def describe(settings: TrafficSettings) -> str:
    if settings.trace:
        return settings.trace + (f", lengths times {settings.length_scale:g}" if settings.length_scale != 1 else "")
    facts = {
        f"{settings.input_tokens} tokens in, {settings.output_tokens} out": True,
        f"give or take {settings.length_spread:.0%}": settings.length_spread,
        f"after one of {settings.prefixes} prefixes of {settings.prefix_tokens}": settings.prefix_tokens,
        f"{settings.turns} turns": settings.turns > 1,
        f"burstiness {settings.burstiness:g}": settings.burstiness != 1,
    }
    return ", ".join(fact for fact, holds in facts.items() if holds)
