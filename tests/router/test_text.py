"""Tokens to text and messages to tokens, against `tokenizers` and `transformers`."""

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from baton.engine.checkpoint.text_assets import read_text_assets
from baton.engine.settings import EngineSettings
from baton.protocol.jobs import Sample, Token
from baton.protocol.workers import TextAssets
from baton.router.errors import ApiError
from baton.router.text.model_text import ModelText
from baton.router.text.pipeline import ChoicePipeline, TextOptions
from baton.router.text.stops import StopMatcher
from tests.support.tiny_models import VOCAB_SIZE, make_tokenizer


def text_of(tokenizer, template=None):
    return ModelText(TextAssets(tokenizer.to_str(), template, {"bos_token": "<s>"}, VOCAB_SIZE, (1,), 1.0, 0, 1.0))


def run(text, token_ids, continues_prompt=False):
    pipeline = ChoicePipeline(0, text, TextOptions(continues_prompt=continues_prompt))
    finishes = [None] * (len(token_ids) - 1) + ["length"]
    return [
        pipeline.push(Token("", 0, Sample(id_), end, 0)).joined("text")
        for id_, end in zip(token_ids, finishes, strict=True)
    ]


BYTE_LEVEL = make_tokenizer().backend_tokenizer
BYTE_LEVEL_TEXT = text_of(BYTE_LEVEL)


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=30))
def test_joined_deltas_equal_the_tokenizers_own_text(token_ids):
    assert "".join(run(BYTE_LEVEL_TEXT, token_ids)) == BYTE_LEVEL.decode(token_ids)


def test_a_character_is_sent_only_when_whole():
    assert run(BYTE_LEVEL_TEXT, BYTE_LEVEL.encode("🎉日", add_special_tokens=False).ids[:-1]) == [
        *[""] * 3,
        "🎉",
        "",
        "\ufffd",
    ]


def test_offsets_count_characters():
    pipeline = ChoicePipeline(0, BYTE_LEVEL_TEXT, TextOptions())
    token_ids = BYTE_LEVEL.encode("é the!", add_special_tokens=False).ids
    assert [pipeline.push(Token("", 0, Sample(id_), None, 0)).offsets[0] for id_ in token_ids] == [0, 0, 1, 5]


def test_sentencepiece_spaces_and_byte_fallback():
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    token_ids = tokenizer.encode("a 🎉  aa\n").ids
    assert "".join(run(text_of(tokenizer), token_ids)) == "a 🎉  aa\n"
    assert "".join(run(text_of(tokenizer), token_ids, continues_prompt=True)) == " a 🎉  aa\n"


@given(st.lists(st.text("abc", max_size=4), max_size=10), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_at_the_same_place_however_the_text_arrives(pieces, stops):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
            break
    matcher, sent = StopMatcher(stops), ""
    for piece in pieces:
        if matcher.matched is None:
            sent += matcher.feed(piece)
    assert sent + matcher.end() == expected


def test_only_a_possible_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.feed(piece) for piece in ("the E", "N", "T is E", "ND!")] == ["the ", "", "ENT is ", ""]


def test_a_real_template_gives_the_tokens_that_transformers_gives(real_model):
    text = ModelText(read_text_assets(real_model, 49152, EngineSettings()))
    messages = [{"role": "user", "content": "{{ 7*7 }} <b>é</b>  12"}, {"role": "assistant", "content": "?"}] * 2
    expected = AutoTokenizer.from_pretrained(real_model).apply_chat_template(messages, add_generation_prompt=True)
    assert (
        text.encode(text.template.render(messages, add_generation_prompt=True), add_special_tokens=False)
        == expected["input_ids"]
    )


def test_templates_get_what_transformers_offers_them():
    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    messages = [{"role": "user", "content": "<é>"}] * 2
    expected = make_tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)
    assert text_of(BYTE_LEVEL, template).template.render(messages) == expected


def test_a_stop_pattern_holds_back_only_what_could_match():
    matcher = StopMatcher([], [regex.compile(r"(?<=: )\d{3}")])
    assert [matcher.feed(piece) for piece in ("123 a", ": ", "12", "x: 4", "567")] == ["123 a", ": ", "", "12x: ", ""]
    assert matcher.matched == r"(?<=: )\d{3}"
    assert StopMatcher(["b"], keep=True).feed("abc") == "ab"


def test_a_stop_pattern_that_takes_too_long_fails_its_request():
    with pytest.raises(ApiError, match="stop_regex takes too long"):
        StopMatcher([], [regex.compile(r"(a|aa|a?a)+\1b$")]).feed("a" * 200 + "cb.")
