"""Exports a checkpoint's tokenizer, chat template and sampling defaults, for routers to use."""

from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer

from engine.checkpoint import read_json
from protocol.startup import StartupError, first_line
from protocol.workers import TextAssets


def read_text_assets(folder: Path, vocab_size: int) -> TextAssets:
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder} has no tokenizer; put the model's tokenizer.json there")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers raises many kinds
        raise StartupError(f"cannot load the tokenizer in {folder} ({first_line(error)}); check its files") from None
    backend.no_truncation()
    backend.no_padding()
    template = tokenizer.chat_template
    path = folder / "generation_config.json"
    generation = {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}
    ends = generation.get("eos_token_id", read_json(folder / "config.json").get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    assets = {
        "tokenizer_json": backend.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "vocab_size": vocab_size,
        "eos_token_ids": [end for end in dict.fromkeys(ends) if end is not None],
        "temperature": generation.get("temperature", 1.0) if generation.get("do_sample", True) else 0.0,
        "top_k": generation.get("top_k", 0),
        "top_p": generation.get("top_p", 1.0),
    }
    try:
        return msgspec.convert(assets, TextAssets, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid ({error}); correct it") from None
