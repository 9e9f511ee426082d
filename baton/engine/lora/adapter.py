"""Reads LoRA adapters in PEFT's format."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load

from baton.engine.checkpoint.files import find, read_json
from baton.engine.kernels.interface import LoRAUpdate
from baton.engine.models.interface import LoRATarget
from baton.runtime.startup import StartupError, first_line

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model|transformer)\.)+")
"""The start of a module's name, which differs between a model's classes and between versions of `transformers`."""
_ENCODER = re.compile(r"(embed_)?(vision|visual|audio)|multi_?modal_|connector|mm_projector")
"""The start of the name, after `_WRAPPERS`, of a module that only images or sound pass through."""
_VARIANTS = re.compile(r"use_(?!rslora).*|lora_bias|alora_.*|layer_replication|target_parameters|.*_config")
"""The PEFT options that make an adapter something other than a plain low-rank update."""
_INERT = ("eva_config", "runtime_config")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base weights unchanged. The others cannot be served."""


class LoRAAdapter(NamedTuple):
    folder: Path
    digest: str
    sites: list[list[LoRAUpdate]]


def fetch_adapter(path: str, revision: str | None = None) -> Path:
    return find(path, revision, _CONFIG, [_CONFIG, _WEIGHTS], lambda config: _check_config(path, config))


def _check_config(path: str, config: dict[str, Any]) -> None:
    if not config.get("peft_type"):
        raise StartupError(f"the {_CONFIG} of {path} has no peft_type; save the adapter again")
    if (kind := str(config["peft_type"]).upper()) != "LORA":
        raise StartupError(f"{path} is a {kind[:50]} adapter; Baton runs only LoRA")
    used = [key for key, value in config.items() if value and _VARIANTS.fullmatch(key) and key not in _INERT]
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        used.append("init_lora_weights")
    if used:
        raise StartupError(f"{path} uses {used[0]}, which Baton cannot run; merge the adapter into its model")


def read_adapter(folder: Path, targets: dict[str, LoRATarget], dtype: torch.dtype, takes_images: bool) -> LoRAAdapter:
    """Reads and checks this rank's shard of an adapter. `dtype` is that of the model's weights."""
    config = read_json(folder / _CONFIG)
    try:
        tensors = load((folder / _WEIGHTS).read_bytes())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {folder / _WEIGHTS} ({first_line(error)}); save the adapter again") from None
    if not tensors:
        raise StartupError(f"{folder / _WEIGHTS} holds no tensors; save the adapter again")
    modules = _by_module(folder, _without_encoders(folder, tensors, takes_images), targets)
    sites: list[list[LoRAUpdate]] = [[] for _ in range(1 + max(target.site for target in targets.values()))]
    hasher = xxhash.xxh3_128()
    for name, (stored_name, pair) in sorted(modules.items(), key=lambda item: f"{item[0]}."):
        site, first_column, (outputs, inputs), own_outputs, own_inputs = targets[name]
        rank, scale = _rank_and_scale(folder, config, stored_name)
        shapes = [list(pair[half].shape) if half in pair else None for half in "AB"]
        if shapes != [[rank, inputs], [outputs, rank]]:
            raise StartupError(
                f"{name} in {folder} has the shapes {shapes[0]} and {shapes[1]}, but the model and the adapter's rank "
                f"call for {[rank, inputs]} and {[outputs, rank]}; use it with the model that it was trained on"
            )
        down, up = (_to_storage_dtype(pair[half], dtype) for half in "AB")
        for letter, half in (("A", down), ("B", up)):
            if not half.isfinite().all():
                raise StartupError(
                    f"{name}.lora_{letter}.weight in {folder} has values that are not finite as {half.dtype}; "
                    "train the adapter again"
                )
        hasher.update(f"{name} {scale}".encode())
        for half in (down, up):
            hasher.update(half.view(torch.uint8).numpy().data)
        down, up = down[:, own_inputs.start : own_inputs.stop], up[list(own_outputs)]
        sites[site].append(LoRAUpdate(down, up, scale, first_column))
    return LoRAAdapter(folder, hasher.hexdigest(), sites)


def _without_encoders(folder: Path, tensors: dict[str, torch.Tensor], takes_images: bool) -> dict[str, torch.Tensor]:
    """Drops the tensors that adapt a vision or audio encoder, as long as that cannot change an answer.

    It cannot if the model is served without images. Nor can it if `lora_B` is still zero, as after training on text.
    """
    encoders = {key for key in tensors if _ENCODER.match(_WRAPPERS.sub("", key))}
    trained = [key for key in sorted(encoders) if ".lora_A." not in key and tensors[key].any()]
    if takes_images and trained:
        raise StartupError(
            f"{folder} adapts the vision encoder ({trained[0][:200]}), and Baton applies adapters only to the decoder; "
            "merge it into its model"
        )
    if len(encoders) == len(tensors):
        raise StartupError(f"{folder} adapts only the model's encoders, and so changes nothing that Baton runs with it")
    return {key: tensor for key, tensor in tensors.items() if key not in encoders}


def _by_module(
    folder: Path, tensors: dict[str, torch.Tensor], targets: dict[str, LoRATarget]
) -> dict[str, tuple[str, dict[str, torch.Tensor]]]:
    """Maps the model's name for each adapted projection to the adapter's name for it, and its halves "A" and "B"."""
    if not targets:
        raise StartupError(f"this model takes no adapters; merge {folder} into its weights")
    own_names = {_WRAPPERS.sub("", name): name for name in targets}
    modules: dict[str, tuple[str, dict[str, torch.Tensor]]] = {}
    for key, tensor in sorted(tensors.items()):
        if not (match := _KEY.fullmatch(key)) or not (name := own_names.get(_WRAPPERS.sub("", match[1]))):
            raise StartupError(
                f"{folder} changes {key[:200]}, which is no projection in a layer of this model; "
                "use it with the model that it was trained on, or merge it into that"
            )
        pair = modules.setdefault(name, (match[1], {}))[1]
        if match[2] in pair:
            raise StartupError(f"{folder} has {name} twice, under different names; save the adapter again")
        pair[match[2]] = tensor
    return modules


def _to_storage_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts a float32 adapter to float16 unless the model is float32, which halves the bytes that a step reads of it.

    The extra precision would be wasted beside 16-bit weights.
    """
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor
    return tensor.to(torch.float32 if dtype == torch.float32 else torch.float16)


def _rank_and_scale(folder: Path, config: dict[str, Any], name: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> Any:
        own = (
            value
            for pattern, value in (config.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", name)
        )
        return next(own, config.get(key, 8))

    try:
        rank, alpha = int(setting("r", "rank_pattern")), float(setting("lora_alpha", "alpha_pattern"))
        if not math.isfinite(alpha):
            raise ValueError(f"lora_alpha is {alpha}")
        return rank, float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
    except (AttributeError, OverflowError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise StartupError(f"{folder / _CONFIG} has no usable r and lora_alpha ({first_line(error)})") from None
