"""Builds a `transformers` model from a checkpoint's tensors."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from baton.engine.checkpoint.architecture import Architecture
from baton.engine.checkpoint.weights import HEAD, Layout, Weights
from baton.engine.quantization.formats import Fp8Weight, dequantize
from baton.runtime.startup import StartupError, first_line

_NOT_WEIGHTS = r".*\.(attn\.(masked_)?bias|inv_freq)$"
_LAYER = re.compile(r"\blayers\.\d+\.")
_NEOX_HEAD = "embed_out.weight"
"""`transformers` renames it as it loads."""


def find_model_class(architecture: Architecture, weights: Weights) -> Any:
    config = architecture.config
    kind: Any
    try:
        if architecture.runs_own_code:
            kind = get_class_from_dynamic_module(config.auto_map["AutoModelForCausalLM"], weights.folder)
        else:
            kind = getattr(transformers, architecture.name, None)
            if kind is None or not isinstance(config, kind.config_class):
                kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except KeyError:
        raise architecture.refusal("transformers has no decoder that generates text for it") from None
    except Exception as error:  # importing runs the model's code
        raise architecture.refusal(f"its code cannot be loaded ({first_line(error)})") from None
    if getattr(kind, "_is_stateful", False):
        raise architecture.refusal("it has recurrent layers, which would mix neighbouring requests")
    if not kind.is_backend_compatible():
        raise architecture.refusal("its code cannot take another attention function")
    return kind


def tied_names(kind: Any) -> set[str]:
    """How the names of the head and the embeddings end. Checkpoints differ in the modules that come before."""
    pairs = kind._tied_weights_keys if isinstance(kind._tied_weights_keys, dict) else {}
    return {HEAD, _NEOX_HEAD, *(".".join(name.split(".")[-2:]) for pair in pairs.items() for name in pair)}


def build(
    kind: Any,
    config: Any,
    weights: Weights,
    dtype: torch.dtype,
    attention: str | None,
    layout: Layout | None = None,
    is_partial: bool = False,
) -> tuple[Any, dict[int, Fp8Weight]]:
    """The model, and the FP8 form of its parameters by their addresses.

    With a layout, only that is read. A partial model leaves some of its checkpoint unused, which still counts as read.
    """
    stored_names = weights.drop_prefix(f"{kind.base_model_prefix}.")
    if not layout and getattr(config, "tie_word_embeddings", False):
        weights.drop_tied_head()
    shapes = {name: torch.Size(shape) for name, shape, *_ in layout} if layout else weights.shapes()
    ignored = re.compile("|".join([_NOT_WEIGHTS, *(kind._keys_to_ignore_on_load_unexpected or ())]))
    tensors, scaled = {}, {}
    for name, shape in shapes.items():
        if not ignored.match(stored := stored_names.get(name, name)):
            tensor = tensors[stored] = dequantize(weight := weights.matrix(name, *shape), dtype)
            if isinstance(weight, Fp8Weight):
                scaled[tensor.data_ptr()] = weight
    model, unused = _from_tensors(kind, config, dict(tensors), dtype, attention, weights)
    weights.forget(
        {name for name, stored in stored_names.items() if stored in unused and not (is_partial and _LAYER.search(name))}
    )
    # An address stands for a tensor only for as long as that lives.
    living = {parameter.data_ptr() for parameter in model.parameters()}
    return model.eval(), {address: weight for address, weight in scaled.items() if address in living}


def _from_tensors(
    kind: Any,
    config: Any,
    tensors: dict[str, torch.Tensor],
    dtype: torch.dtype,
    attention: str | None,
    weights: Weights,
) -> tuple[Any, set[str]]:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report would only repeat the one below
    try:
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise StartupError(f"cannot load {weights.folder} ({first_line(error)[:300]}); check its files") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise StartupError(
            f"{name} in {weights.folder} is {list(found)}, but config.json calls for {list(wanted)}; "
            "use the config that came with the weights"
        )
    if report["missing_keys"]:
        name = min(report["missing_keys"])
        raise StartupError(f"{weights.folder} has no tensor {name}; its weights do not match its config.json")
    return model, set(report["unexpected_keys"])
