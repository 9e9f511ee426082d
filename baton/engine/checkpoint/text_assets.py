"""Exports a checkpoint's tokenizer, chat template and sampling defaults, for routers to use."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec
from jinja2 import TemplateSyntaxError

from baton.engine.checkpoint.files import read_json
from baton.engine.checkpoint.tokenizer import load_tokenizer
from baton.engine.settings import EngineSettings
from baton.protocol.chat_template import environment
from baton.protocol.workers import TextAssets
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line


def read_text_assets(
    folder: Path, vocab_size: int, settings: EngineSettings, processors: tuple[str, ...] = ()
) -> TextAssets:
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder} has no tokenizer; put the model's tokenizer.json there")
    try:
        tokenizer = load_tokenizer(folder, settings.trust_remote_code)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers raises many kinds of exception.
        raise StartupError(f"cannot load the tokenizer in {folder} ({first_line(error)}); check its files") from None
    backend.no_truncation()
    backend.no_padding()
    template = _read_custom_template(settings.chat_template) if settings.chat_template else tokenizer.chat_template
    if not settings.chat_template and (folder / "chat_template.json").exists():  # A multimodal processor's template
        template = read_json(folder / "chat_template.json").get("chat_template", template)
    path = folder / "generation_config.json"
    generation = {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}
    config = read_json(folder / "config.json")
    ends = generation.get("eos_token_id", ((config.get("text_config") or {}) | config).get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    assets = {
        "tokenizer_json": backend.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "vocab_size": vocab_size,
        "eos_token_ids": [end for end in dict.fromkeys(ends) if isinstance(end, int) and 0 <= end < vocab_size],
        "temperature": generation.get("temperature", 1.0) if generation.get("do_sample", True) else 0.0,
        "top_k": generation.get("top_k", 0),
        "top_p": generation.get("top_p", 1.0),
        "min_p": generation.get("min_p", 0.0),
        "repetition_penalty": generation.get("repetition_penalty", 1.0),
        "tool_template": template.get("tool_use") if isinstance(template, dict) else None,
        "tool_call_parser": None if settings.tool_call_parser == "auto" else settings.tool_call_parser,
        "reasoning_parser": None if settings.reasoning_parser == "auto" else settings.reasoning_parser,
        "logits_processors": sorted(processors),
    }
    try:
        return msgspec.convert(assets, TextAssets, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid ({error}); correct it") from None


def _read_custom_template(given: str) -> str:
    source = given
    if "{{" not in given and "{%" not in given:
        try:
            source = read_text(Path(given))
        except (OSError, UnicodeError) as error:
            raise StartupError(
                f"cannot read --chat-template {given} ({first_line(error)}); give a UTF-8 file"
            ) from None
    with suppress(ValueError, TypeError, KeyError):  # The file may be a chat_template.json or a tokenizer_config.json.
        source = str(json.loads(source)["chat_template"])
    try:
        environment().parse(source)
    except TemplateSyntaxError as error:
        raise StartupError(f"--chat-template is wrong on line {error.lineno}: {first_line(error)}") from None
    if "messages" not in source:
        raise StartupError("--chat-template never uses `messages`; give a Jinja chat template")
    return source
