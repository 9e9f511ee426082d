"""The tokenizer that a worker gives to routers, against the checkpoint's own tokenizer.json."""

import shutil

import pytest
from tokenizers import Tokenizer

from baton.engine.checkpoint.text_assets import read_text_assets
from baton.engine.settings import EngineSettings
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
