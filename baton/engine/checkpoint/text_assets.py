"""Exports a checkpoint's tokenizer, chat template and sampling defaults, for routers to use."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError

from baton.engine.checkpoint.files import read_json
from baton.engine.checkpoint.tokenizer import TOKENIZER_FILES, load_tokenizer
from baton.engine.settings import SAMPLING_DEFAULTS, EngineSettings
from baton.protocol.chat_template import environment
from baton.protocol.workers import TextAssets
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line

_GENERATION_CONFIG = "generation_config.json"


def read_text_assets(
    folder: Path, vocab_size: int, settings: EngineSettings, processors: tuple[str, ...] = ()
) -> TextAssets:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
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
    path = _generation_config_path(folder, settings.generation_config)
    generation, own_generation = map(_read_generation_config, (path, folder / _GENERATION_CONFIG))
    config = read_json(folder / "config.json")
    ends = own_generation.get("eos_token_id", ((config.get("text_config") or {}) | config).get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    assets = {
        "tokenizer_json": backend.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "vocab_size": vocab_size,
        "eos_token_ids": [end for end in dict.fromkeys(ends) if isinstance(end, int) and 0 <= end < vocab_size],
        **_sampling_defaults(generation, settings),
        "template_defaults": settings.template_defaults,
        "aliases": settings.model_aliases,
        "tool_template": template.get("tool_use") if isinstance(template, dict) else None,
        "tool_call_parser": None if settings.tool_call_parser == "auto" else settings.tool_call_parser,
        "reasoning_parser": None if settings.reasoning_parser == "auto" else settings.reasoning_parser,
        "logits_processors": sorted(processors),
    }
    try:
        return msgspec.convert(assets, TextAssets, strict=False)
    except msgspec.ValidationError as error:
        source = f"--override-generation-config or {path}" if settings.generation_overrides else path
        raise StartupError(f"{source} is not valid ({error}); correct it") from None


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _read_generation_config(path: Path) -> dict[str, Any]:
    return _without_nulls(read_json(path)) if path.exists() else {}


def _generation_config_path(model_folder: Path, choice: str) -> Path:
    """Returns the file with the sampling defaults. The EOS tokens always come from the model's own file."""
    if choice in ("auto", "none"):
        return model_folder / _GENERATION_CONFIG
    if not (path := Path(choice).expanduser() / _GENERATION_CONFIG).is_file():
        raise StartupError(f"--generation-config {choice} has no {_GENERATION_CONFIG}; give auto, none or a folder")
    return path


def _sampling_defaults(generation: dict[str, Any], settings: EngineSettings) -> dict[str, Any]:
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    if settings.generation_config != "none":
        defaults |= {key: generation[key] for key in SAMPLING_DEFAULTS if key in generation}
        if not generation.get("do_sample", True):
            defaults["temperature"] = 0.0
        # A model's own `max_new_tokens` is often left over from an example, so only the operator's is a cap.
        if settings.generation_config != "auto" and "max_new_tokens" in generation:
            defaults["max_new_tokens"] = generation["max_new_tokens"]
    return defaults | _without_nulls(settings.generation_overrides)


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
