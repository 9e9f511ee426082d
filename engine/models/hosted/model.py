"""Builds a `transformers` model from a checkpoint's tensors, and runs its steps."""

import copy
import inspect
import re
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from engine.kernels.interface import EagerKernels
from engine.kernels.quantization import Scaled, widen
from engine.kv_cache import KvCache
from engine.models.architecture import Architecture
from engine.models.hosted import attention
from engine.models.hosted.modules import Mover
from engine.models.shard import Shard
from engine.weights import Weights
from protocol.startup import StartupError, first_line

_NOT_WEIGHTS = r".*\.(attn\.(masked_)?bias|inv_freq)$"


def model_class(architecture: Architecture, weights: Weights, trusts_code: bool) -> Any:
    config = architecture.config
    own = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    kind: Any
    try:
        if own and trusts_code:
            kind = get_class_from_dynamic_module(own, weights.folder)
        else:
            kind = (
                getattr(transformers, architecture.name, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            )
    except KeyError:
        raise architecture.refusal("transformers has no decoder that generates text for it") from None
    except Exception as error:  # importing runs the model's code
        raise architecture.refusal(f"its code cannot be loaded ({first_line(error)})") from None
    if getattr(kind, "_is_stateful", False):
        raise architecture.refusal("it has recurrent layers, which would mix neighbouring requests")
    if not kind.is_backend_compatible():
        raise architecture.refusal("its code cannot take another attention function")
    return kind


class Hosted:
    def __init__(
        self,
        kind: Any,
        architecture: Architecture,
        kernels: EagerKernels[Any],
        shard: Shard,
        weights: Weights,
        cache: KvCache,
    ) -> None:
        self._kernels = kernels
        self._team = shard.team
        self._num_layers = shard.whole.num_layers
        self._attention = attention.PagedAttention(kernels, shard, cache)
        with torch.no_grad():
            self._model, scaled = _build(kind, architecture, kernels, weights)
            mover = Mover(kernels, shard, scaled)
            try:
                mover.move(self._model)
                _settle(self._model, kernels)
            except (AttributeError, TypeError, ValueError) as error:
                raise architecture.refusal(f"its modules are not the usual ones ({first_line(error)})") from None
            scaled.clear()
        for module in self._model.modules():
            module.paged_attention = self._attention
        self.targets, self.routing = mover.targets, mover.routing
        self._picks_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters

    @torch.inference_mode()
    def _logits(self) -> torch.Tensor:
        token_ids, positions, output_rows = (each.long() for each in self._kernels.places())
        self._attention.calls = 0
        self.routing.clear()
        if self._team.size > 1:  # only the leader knows them
            self._team.steps.broadcast(token_ids)
        options = {"logits_to_keep": output_rows} if self._picks_rows else {}
        options["attention_mask"] = torch.ones_like(positions, dtype=torch.bool)[None]  # or it would look for sequences
        result = self._model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, **options)
        if self._attention.calls != self._num_layers:
            raise attention.Unsupported(f"only {self._attention.calls} of its {self._num_layers} layers are attention")
        logits: torch.Tensor = result.logits[0]
        if not self._picks_rows:
            self._kernels.keep(self._kernels.kept[output_rows])
            return logits[output_rows]
        return logits

    def forward(self) -> torch.Tensor:
        return self._logits().clone()  # steering changes it in place, which an inference tensor does not allow


def _build(
    kind: Any, architecture: Architecture, kernels: EagerKernels[Any], weights: Weights
) -> tuple[Any, dict[int, Scaled]]:
    config = copy.deepcopy(architecture.config)
    config.__dict__.pop("quantization_config", None)
    on_cpu = kernels.activations == torch.float32
    dtype = weights.stored_dtype if on_cpu else kernels.activations  # so that most tensors stay in their files for now
    stored_names = weights.drop_prefix(f"{kind.base_model_prefix}.")
    shapes = weights.shapes()
    if (
        getattr(config, "tie_word_embeddings", False)
        and [*shapes.values()].count(shapes.get("lm_head.weight", torch.Size([0]))) > 1
    ):
        del shapes["lm_head.weight"]
    ignored = re.compile("|".join([_NOT_WEIGHTS, *(kind._keys_to_ignore_on_load_unexpected or ())]))
    tensors, scaled = {}, {}
    for name, shape in shapes.items():
        if not ignored.match(stored_names[name]):
            tensor = tensors[stored_names[name]] = widen(weight := weights.matrix(name, *shape), dtype)
            if isinstance(weight, Scaled):
                scaled[tensor.data_ptr()] = weight
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report would only repeat the one below
    try:
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=dict(tensors),
            dtype=dtype,
            attn_implementation=attention.NAME,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise StartupError(f"cannot load {weights.folder} ({first_line(error)[:300]}); check its files") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"{name} in {weights.folder} is {list(found)}, but config.json calls for {list(wanted)}; "
            "use the config that came with the weights"
        )
    for name in sorted(report["missing_keys"]):
        raise StartupError(f"{weights.folder} has no tensor {name}; its weights do not match its config.json")
    # An address stands for a tensor only for as long as that lives.
    living = {parameter.data_ptr() for parameter in model.parameters()}
    return model.eval(), {address: weight for address, weight in scaled.items() if address in living}


def _settle(model: Any, kernels: EagerKernels[Any]) -> None:
    """Copies what the kernels have not taken out of the checkpoint's files, and gives it the activations' type."""
    on_cpu = kernels.activations == torch.float32
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            is_narrow = on_cpu and tensor.dtype in (torch.bfloat16, torch.float16)
            tensor.data = tensor.data.to(kernels.device, torch.float32 if is_narrow else tensor.dtype, copy=True)
        if on_cpu and hasattr(module, "scalar_embed_scale"):  # it was rounded to the checkpoint's type
            module.embed_scale.fill_(module.scalar_embed_scale)
