"""Finds a model's files, downloading them if need be, and checks that Baton can run them."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download

from protocol.startup import StartupError, first_line

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_WANTED = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


def fetch(model: str, revision: str | None, weights: bool = True) -> Path:
    """The folder that holds a model, given as a folder or as a Hugging Face name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        _check_config(model, folder / "config.json")
    elif model.startswith((".", "/", "~")) or folder.exists():
        raise StartupError(f"{model} is not a folder; give the folder with config.json, or a Hugging Face name")
    else:
        folder = _download(model, revision, _WANTED + ["model*.safetensors"] * weights)
    if weights:
        weight_files(folder)
    return folder


def _download(model: str, revision: str | None, wanted: list[str]) -> Path:
    try:
        # The architecture is checked before gigabytes are fetched.
        _check_config(model, Path(hf_hub_download(model, "config.json", revision=revision)))
        return Path(snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}; check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on huggingface.co; check the name, or set HF_TOKEN if it is private"
    except StartupError:
        raise
    except Exception as error:  # the disk, the hub, or whichever HTTP library it uses
        cause = first_line(error.__cause__ or error)[:160]
        problem = f"could not be downloaded ({cause}); check the name and the network, or give a folder"
    raise StartupError(f"{model} {problem}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({first_line(error)}); is this a complete model folder?") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object; restore it from the model's source")
    return content


def _check_config(model: str, path: Path) -> None:
    config = read_json(path)
    architecture = (config.get("architectures") or [f"{str(config.get('model_type')).title()}ForCausalLM"])[0]
    if architecture not in ARCHITECTURES:
        raise StartupError(f"{model} is a {architecture}, which Baton cannot run; use {', '.join(ARCHITECTURES)}")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unknown")
        raise StartupError(f"{model} is quantized ({method}), which Baton cannot load; use the unquantized model")


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else ["model.safetensors"]
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{folder} has no {name}; Baton needs all of a model's weights, as safetensors")
    return [folder / name for name in names]
