"""Tells whether a checkpoint gives embeddings or scores, and reads its sentence-transformers files."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import xxhash

from baton.engine.checkpoint.files import architecture_name, is_generative, module_folders, read_json
from baton.protocol.workers import PoolingTask
from baton.runtime.startup import StartupError

S = TypeVar("S")
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older versions name the modes, in the order in which their results are joined."""
DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class DenseModule(msgspec.Struct, frozen=True):
    """A linear layer after the pooling."""

    out_features: int
    activation_function: Literal["torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"]
    use_residual: Literal[False] = False
    folder: str = ""
    digest: str = ""


class PoolingConfig(msgspec.Struct, frozen=True):
    task: PoolingTask
    modes: tuple[PoolingMode, ...]
    activates: bool
    """Whether an embedding is normalized, or a score goes through a sigmoid."""
    dense: tuple[DenseModule, ...] = ()
    max_length: int | None = None
    """The most tokens that the model was trained on, which may be fewer than it has positions."""
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""


class _Modes(msgspec.Struct):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True


class _TransformerModule(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _ModelSettings(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def read_pooling(folder: Path, runner: str) -> PoolingConfig | None:
    """Returns None for a model that generates text. `runner` is the value of --runner."""
    config, modules = read_json(folder / "config.json"), module_folders(folder)
    kinds = [kind for kind, _ in modules]
    if is_generative(config) and (runner == "generate" or (runner == "auto" and "Pooling" not in kinds)):
        return None
    name = architecture_name(config)
    if runner == "generate":
        raise StartupError(f"a {name} generates no text; leave out --runner")
    transformer = _read(folder / "sentence_bert_config.json", _TransformerModule)
    settings = _read(folder / "config_sentence_transformers.json", _ModelSettings)
    max_length = transformer.max_seq_length or _tokenizer_limit(folder)
    if name.endswith("ForSequenceClassification"):
        return PoolingConfig("score", ("cls",), _has_sigmoid(config, settings), max_length=max_length)
    if "Pooling" not in kinds and len(kinds) <= 1:  # These are the defaults of vLLM and of sentence-transformers.
        is_decoder = is_generative(config) or config.get("model_type") in DECODER_TYPES
        return PoolingConfig("embed", ("lasttoken" if is_decoder else "mean",), is_decoder, max_length=max_length)
    dense = tuple(_read_dense(folder, path) for kind, path in modules if kind == "Dense")
    normalizes = kinds[-1] == "Normalize"
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *(["Normalize"] if normalizes else [])]:
        raise StartupError(
            f"{folder / 'modules.json'} has the modules {', '.join(kinds)}; "
            "Baton runs a Transformer, then Pooling, any Dense modules and Normalize"
        )
    path = folder / modules[1][1] / "config.json"
    flags, pooling = read_json(path), _read(path, _Modes)
    modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    modes = modes or tuple(mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag)) or ("mean",)
    prompts = {key: text or "" for key, text in settings.prompts.items()}
    default = prompts.get(settings.default_prompt_name or "", "")
    if not pooling.include_prompt and modes != ("lasttoken",):
        if default:
            raise StartupError(f"{path} leaves the model's prompt out of the pooling, which Baton cannot do")
        prompts = {}
    return PoolingConfig("embed", modes, normalizes, dense, max_length, transformer.do_lower_case, prompts, default)


def _read(path: Path, kind: type[S]) -> S:
    try:
        return msgspec.convert(read_json(path) if path.exists() else {}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"Baton cannot follow {path} ({error})") from None


def _read_dense(folder: Path, path: str) -> DenseModule:
    weights = folder / path / "model.safetensors"
    digest = xxhash.xxh3_128_hexdigest(weights.read_bytes()) if weights.is_file() else ""
    return msgspec.structs.replace(_read(folder / path / "config.json", DenseModule), folder=path, digest=digest)


def _tokenizer_limit(folder: Path) -> int | None:
    path = folder / "tokenizer_config.json"
    limit = read_json(path).get("model_max_length") if path.exists() else None
    return limit if isinstance(limit, int) and 0 < limit < 2**31 else None


def _has_sigmoid(config: dict[str, Any], settings: _ModelSettings) -> bool:
    if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise StartupError(f"the model is a classifier with {labels} labels; Baton serves those with one, as rerankers")
    named = settings.activation_fn or (config.get("sentence_transformers") or {}).get("activation_fn")
    kind = str(named or config.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise StartupError(f"the model's scores go through {kind}, and Baton has only Sigmoid and Identity")
    return kind == "Sigmoid"
