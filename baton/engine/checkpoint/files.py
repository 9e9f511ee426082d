"""Finds a model's files, downloading them if need be, and checks that Baton can run them."""

import glob
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import errors, hf_hub_download, snapshot_download

from baton.engine.quantization.config import Quantization, UnknownVariant, parse_quantization
from baton.protocol.model_spec import WeightSource
from baton.runtime.startup import StartupError, first_line

_DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_POOLING_MODELS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
_WANTED = ["*.json", "*.jinja", "tokenizer.model", "tiktoken.model", "merges.txt", "vocab.txt"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(model: str, revision: str | None, weights: bool = True, code: bool = False) -> Path:
    """Returns the folder of a model, which is given as a folder or as a Hugging Face name to download."""
    if os.path.exists(Path(model, "model_index.json")):  # noqa: PTH110 (as in `find`)
        raise StartupError(f"{model} is no language model; serve it with --image-model or --video-model")
    wanted = list(_WANTED)
    if weights:
        wanted.append("model*.safetensors")
    if code:
        wanted.append("*.py")
    check = partial(_check_config, model)
    folder = find(model, revision, "config.json", wanted, check)
    if not os.path.isdir(os.path.expanduser(model)):  # noqa: PTH111, PTH112 (as in `find`)
        # Only the index says which other files hold weights. A snapshot's folder is named for its commit.
        names = [name for name in _weight_names(folder) if name.endswith(".safetensors")] if weights else []
        in_modules = ("config.json", _SINGLE) if weights else ("config.json",)
        names += [f"{path}/{name}" for _, path in module_folders(folder) if path for name in in_modules]
        more = ["config.json", _NAMED_TEMPLATES, *map(glob.escape, names)]  # the hub warns if no file matches
        find(model, folder.name, "config.json", more, check, is_nested=True)
    if weights:
        weight_files(folder)
    return folder


def find(
    model: str,
    revision: str | None,
    config: str,
    wanted: list[str],
    check: Callable[[dict[str, Any]], object],
    is_nested: bool = False,
) -> Path:
    """Returns the folder of a model or an adapter, and downloads the `wanted` files if it is not local.

    `check` is called with the contents of the file `config` first, so that a refusal does not wait for a download.
    """
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if os.path.isdir(folder):  # noqa: PTH112 (pathlib's raises for a name that is too long)
        check(read_json(folder / config))
        return folder
    if model.startswith((".", "/", "~")) or os.path.lexists(folder):
        raise StartupError(f"{model} is not a folder; give the folder with {config}, or a Hugging Face name")
    try:
        check(read_json(Path(hf_hub_download(model, config, revision=revision))))
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=wanted, ignore_patterns=[] if is_nested else ["*/*"]
            )
        )
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}; check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on huggingface.co; check the name, or set HF_TOKEN if it is private"
    except errors.RemoteEntryNotFoundError:
        problem = f"has no {config}; use a repository in Hugging Face's format"
    except StartupError:
        raise
    except Exception as error:  # It may come from the disk, the hub or the hub's HTTP library.
        cause = first_line(error.__cause__ or error)[:160]
        problem = f"could not be downloaded ({cause}); check the name and the network, or give a folder"
    raise StartupError(f"{model} {problem}")


def pin_source(source: WeightSource, folder: Path, digest: str) -> WeightSource:
    """Gives a source its digest, and an absolute path or a commit, from the folder that it was found in.

    A worker that joins later then finds the same files, even from another directory or after a branch has moved.
    """
    if folder == Path(source.path).expanduser():
        return WeightSource(str(folder.absolute()), digest=digest)
    return WeightSource(source.path, folder.name, digest)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({first_line(error)}); is this a complete model folder?") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object; restore it from the model's source")
    return content


def architecture_name(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [f"{str(config.get('model_type')).title()}ForCausalLM"])[0])


def is_generative(config: dict[str, Any]) -> bool:
    name, own_classes = architecture_name(config), config.get("auto_map") or ()
    if name.endswith("ForSequenceClassification"):
        return False
    return name.endswith(_DECODERS) or "AutoModelForCausalLM" in own_classes


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def module_folders(folder: Path) -> list[tuple[str, str]]:
    """Returns the class and the subfolder of each sentence-transformers module that a checkpoint has."""
    if not (path := folder / "modules.json").exists():
        return []
    try:
        modules = msgspec.convert(json.loads(path.read_bytes()), list[_Module])
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot read {path} ({first_line(error)}); restore it from the model's source") from None
    if any(Path(each.path).is_absolute() or ".." in Path(each.path).parts for each in modules):
        raise StartupError(f"{path} names a folder outside the model's own")
    return [(each.type.rpartition(".")[2], each.path) for each in modules]


def _check_config(model: str, config: dict[str, Any]) -> None:
    name = architecture_name(config)
    if config.get("model_type") == "whisper":
        raise StartupError(f"{model} is no language model; serve it with --transcribe-model")
    is_text_model = is_generative(config) or (name.endswith(_POOLING_MODELS) and "vocab_size" in config)
    if not is_text_model or (config.get("is_encoder_decoder") and not name.endswith("EncoderModel")):
        raise StartupError(
            f"{model} is a {name}, which Baton cannot run; "
            "use a decoder that generates text, an embedding model or a reranker"
        )
    _parse_quantization(model, _quantization_config(config))


def _quantization_config(config: dict[str, Any]) -> Any:
    """A multimodal model may have it under `text_config`."""
    places = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    return next(filter(None, (each.get("quantization_config") for each in places)), None)


def read_quantization(folder: Path) -> Quantization:
    return _parse_quantization(str(folder), read_quantization_config(folder))


def read_quantization_config(folder: Path) -> Any:
    given, own_file = _quantization_config(read_json(folder / "config.json")), folder / "hf_quant_config.json"
    if not given and own_file.exists():  # ModelOpt may keep its settings there.
        given = {"quant_method": "modelopt"} | read_json(own_file)
    return given


def _parse_quantization(model: str, given: Any) -> Quantization:
    try:
        return parse_quantization(given)
    except UnknownVariant as variant:
        raise StartupError(
            f"{model} is quantized ({variant}), which Baton cannot load; "
            "use the unquantized model, or one in FP8, NVFP4, MXFP4, AWQ, GPTQ or compressed-tensors at 4 or 8 bits"
        ) from None


def has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _weight_names(folder))


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that `transformers` would read, and any complete set of shards beside them.

    If there are both a single file and shards, `Weights` checks that they hold the same tensors.
    """
    names = sorted(_weight_names(folder))
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{folder} has no {name}; Baton needs all of a model's weights, as safetensors")
    return [folder / name for name in names]


def _weight_names(folder: Path) -> set[str]:
    if named := read_json(folder / "config.json").get("transformers_weights"):
        return _shard_names(folder / named) if str(named).endswith(".index.json") else {str(named)}
    names = _shard_names(folder / _INDEX) if (folder / _INDEX).exists() else {_SINGLE}
    if (folder / _SINGLE).is_file():  # Saving one file over shards deletes them, but may leave their index.
        return {_SINGLE, *names} if all((folder / name).is_file() for name in names) else {_SINGLE}
    return names


def _shard_names(index: Path) -> set[str]:
    if not (files := read_json(index).get("weight_map")) or not isinstance(files, dict):
        raise StartupError(f"{index} has no weight_map; restore it from the model's source")
    return set(map(str, files.values()))
