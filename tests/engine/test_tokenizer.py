"""The tokenizer that a worker gives to routers, against the checkpoint's own tokenizer.json."""

import json
import shutil
from base64 import b64encode

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers

from baton.engine.checkpoint.tekken import PATTERN
from baton.engine.checkpoint.text_assets import read_text_assets
from baton.engine.settings import EngineSettings
from baton.protocol.chat_template import environment
from tests.engine.test_models import edit_json
from tests.support.tiny_models import TEMPLATE, VOCAB_SIZE

TEXT = " the quick  brown fox\njumps über"


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_declares(tmp_path, tiny_model, declared, model_type):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=declared)
    edit_json(folder / "config.json", model_type=model_type)
    assets = read_text_assets(folder, VOCAB_SIZE, EngineSettings())
    ours, written = Tokenizer.from_str(assets.tokenizer_json), Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ours.encode(TEXT).ids == written.encode(TEXT).ids
    assert ours.decode(ours.encode(TEXT).ids) == TEXT
    assert (assets.chat_template, assets.special_tokens["eos_token"]) == (TEMPLATE, "</s>")


def test_a_named_template_for_tools_is_used(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}{{ messages }}")
    assets = read_text_assets(folder, VOCAB_SIZE, EngineSettings())
    assert (assets.chat_template, assets.tool_template) == (TEMPLATE, "{{ tools }}{{ messages }}")


NUM_SPECIAL = 30
PIECES = [*(bytes([byte]) for byte in range(256)), b"'T", b"Th", b"The", b"12", b"\xc3\xbc", b"unused"]
TEKKEN_TEXT = "[INST]'The 12ü"
TEKKEN_IDS = [
    1,
    3,
    *(NUM_SPECIAL + PIECES.index(piece) for piece in (b"'T", b"h", b"e", b" ", b"1", b"2", b"\xc3\xbc")),
]
"""Tekken takes an apostrophe with its word, and each digit by itself."""


def save_tekken(folder, model, version="v7"):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    config = {"pattern": PATTERN, "version": version, "default_num_special_tokens": NUM_SPECIAL}
    config["default_vocab_size"] = NUM_SPECIAL + len(PIECES) - 1
    vocab = [{"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(PIECES)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    return folder


def tokenizer_in(folder):
    return Tokenizer.from_str(read_text_assets(folder, VOCAB_SIZE, EngineSettings()).tokenizer_json)


def test_tekken_json_alone_is_a_tokenizer(tmp_path, tiny_model):
    folder = save_tekken(tmp_path / "model", tiny_model)
    tokenizer = tokenizer_in(folder)
    assert tokenizer.encode(TEKKEN_TEXT).ids == TEKKEN_IDS
    assert tokenizer.decode(TEKKEN_IDS) == "'The 12ü"
    assert tokenizer.token_to_id("unused") is None
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    edit_json(folder / "tekken.json", special_tokens=[{"rank": n, "token_str": name} for n, name in enumerate(names)])
    assert tokenizer_in(folder).encode("[THINK]</s>").ids == [1, 3, 2]


@pytest.mark.parametrize("has_tekken_json", [False, True])
def test_a_tekken_vocabulary_with_another_pattern_gets_its_own(tmp_path, tiny_model, has_tekken_json):
    folder = save_tekken(tmp_path / "model", tiny_model)
    tokenizer = tokenizer_in(folder)
    words = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    assert tokenizer.encode(TEKKEN_TEXT).ids != TEKKEN_IDS
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>"}')
    if not has_tekken_json:
        (folder / "tekken.json").unlink()
    assert tokenizer_in(folder).encode(TEKKEN_TEXT).ids == TEKKEN_IDS


TOOLS = '[AVAILABLE_TOOLS][{"name": "f"}][/AVAILABLE_TOOLS]'
LISTED_CALL = '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}]</s>'
SYSTEM, RESULT = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R[/TOOL_RESULTS]"
MISTRAL_PROMPTS = {
    "v3": f"<s>[INST]a[/INST]b</s>{TOOLS}[INST]S\n\nc[/INST]{LISTED_CALL}"
    '[TOOL_RESULTS]{"content": "R", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    "v7": f"{SYSTEM}[INST]a[/INST]b</s>{TOOLS}[INST]c[/INST]{LISTED_CALL}{RESULT}",
    "v11": f"{SYSTEM}[INST]a[/INST]b</s>{TOOLS}[INST]c[/INST]"
    f'[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{{"x": 1}}</s>{RESULT}',
    "v13": f'{SYSTEM}{TOOLS}[INST]a[/INST]b</s>[INST]c[/INST][TOOL_CALLS]f[ARGS]{{"x": 1}}</s>'
    "[TOOL_RESULTS]R[/TOOL_RESULTS]",
}


@pytest.mark.parametrize("version", MISTRAL_PROMPTS)
def test_tekken_json_alone_gives_the_prompt_format_of_its_version(tmp_path, tiny_model, version):
    assets = read_text_assets(save_tekken(tmp_path / "model", tiny_model, version), VOCAB_SIZE, EngineSettings())
    turns = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"x": 1}}}
    messages = [{"role": role, "content": content} for role, content in turns]
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "R", "tool_call_id": call["id"]},
    ]
    template = environment().from_string(assets.chat_template)
    assert (
        template.render(messages=messages, tools=[{"name": "f"}], **assets.special_tokens) == MISTRAL_PROMPTS[version]
    )
