"""Seeded fuzzing of stop strings and of the key file."""

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.router.http.key_file import parse_keys
from baton.router.tenancy import Caller, digest_of
from baton.router.text.stops import StopMatcher

LETTERS = st.text("abé", max_size=6)


@settings(max_examples=400)
@given(st.lists(LETTERS.filter(bool), min_size=1, max_size=5), st.lists(LETTERS, max_size=12), st.booleans())
def test_stops_cut_where_the_first_ends_and_hold_only_what_could_begin_one(stops, pieces, keep):
    matcher, fed, sent = StopMatcher(stops, keep=keep), "", ""
    for piece in pieces:
        fed, sent = fed + piece, sent + matcher.feed(piece)
        if found := [(fed.find(stop) + len(stop), fed.find(stop), stop) for stop in stops if stop in fed]:
            end, start, stop = min(found)
            assert (sent, matcher.matched) == (fed[: end if keep else start], stop)
            return
        cut = next(at for at in range(len(fed) + 1) if any(stop.startswith(fed[at:]) for stop in stops))
        assert (sent, matcher.matched) == (fed[:cut], None)
    assert sent + matcher.end() == fed


WORDS = [
    "sk-secret9",
    "key",
    "name=",
    "limit=",
    "priority=",
    "weight=",
    "models=",
    ",",
    '"',
    "'",
    "“",
    "#",
    " ",
    "\t",
    "-",
    "=",
    "4",
    "é",
    "\0",
]


@settings(max_examples=400)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=8).map("".join) | st.text(max_size=12), max_size=6))
def test_no_lines_cost_a_good_key_or_are_quoted(lines):
    callers, problems = parse_keys("\n".join(['sk-good1 name="Blue Team"', *lines, "sk-good2 limit=3"]).encode())
    assert {Caller.of("sk-good1", "Blue Team"), Caller.of("sk-good2", limit=3)} <= set(callers)
    assert not {caller.digest for caller in callers} & set(map(digest_of, ["", "-", "--", "---", "=", "#", "é"]))
    assert "secret9" not in "".join(problems)


@given(st.binary(max_size=60))
def test_any_bytes_give_keys_or_problems(data):
    callers, problems = parse_keys(data)
    assert len(callers) + len(problems) <= len(data)
