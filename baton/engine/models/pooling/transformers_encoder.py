"""Any other embedding model or cross-encoder. Its `transformers` code runs one text at a time, so nothing is padded.

Its linear layers are moved onto Baton's kernels.
"""

from functools import partial
from inspect import signature
from itertools import pairwise
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING

from baton.engine.checkpoint.weights import Weights
from baton.engine.distributed.tp_group import TPGroup
from baton.engine.kernels.interface import EagerKernels
from baton.engine.models.architecture import Architecture
from baton.engine.models.interface import LoRATarget, StepMedia
from baton.engine.models.pooling.interface import PoolingModel
from baton.runtime.startup import StartupError, first_line


def _auto_class(architecture: Architecture) -> Any:
    if architecture.pooling and architecture.pooling.task == "score":
        return transformers.AutoModelForSequenceClassification
    has_own_class = type(architecture.config) in MODEL_FOR_TEXT_ENCODING_MAPPING and not architecture.runs_own_code
    return transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel


def count_parameters(architecture: Architecture) -> int:
    with torch.device("meta"):
        model = _auto_class(architecture).from_config(architecture.config, trust_remote_code=architecture.runs_own_code)
    return sum(each.numel() for each in model.parameters())


class TransformersEncoder(PoolingModel):
    def __init__(self, architecture: Architecture, kernels: EagerKernels[Any], weights: Weights) -> None:
        self.targets: dict[str, LoRATarget] = {}
        self.routing: list[torch.Tensor] = []
        self.media: StepMedia | None = None
        self._kernels = kernels
        self._scores = bool(architecture.pooling and architecture.pooling.task == "score")
        if weights.quantization.method:
            raise architecture.refusal("it is quantized, which only a native embedding model may be")
        weights.hash_whole_tensors(TPGroup(), drop_prefix="model.")
        weights.skip_where(lambda _: True)
        self._model = self._load(architecture, weights).to(kernels.device)
        self._takes_types = "token_type_ids" in signature(self._model.forward).parameters
        self._takes_types &= getattr(architecture.config, "type_vocab_size", 0) > 1

    def _load(self, architecture: Architecture, weights: Weights) -> Any:
        options = {
            "trust_remote_code": architecture.runs_own_code,
            "use_safetensors": True,
            "output_loading_info": True,
        }
        try:
            model, report = _auto_class(architecture).from_pretrained(
                weights.folder, config=architecture.config, dtype=self._kernels.activations, **options
            )
        except Exception as error:  # transformers raises many kinds of exception.
            raise architecture.refusal(f"transformers cannot load it ({first_line(error)})") from None
        if missing := [name for name in report["missing_keys"] if self._scores or not name.startswith("pooler.")]:
            raise StartupError(f"{weights.folder} has no tensor {min(missing)}; its weights do not match its config")
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                bias = None if module.bias is None else module.bias.data
                module.forward = partial(self._linear, self._kernels.matrix([module.weight.data], bias))  # type: ignore[method-assign]
                module.weight = torch.nn.Parameter(module.weight.new_empty(0))
        for tensor in model.parameters():
            tensor.data = tensor.data.clone()  # The files may change.
        return model

    def _linear(self, matrix: Any, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(x.contiguous(), matrix)

    @torch.inference_mode()
    def forward(self) -> torch.Tensor:
        """A cross-encoder's score stands in every row of its text."""
        token_ids, results = self._kernels.step_tensors()[0].long(), []
        for start, end in pairwise(self._kernels.host_step.row_starts.tolist()):
            inputs = {"input_ids": token_ids[None, start:end]}
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if self._takes_types:
                inputs["token_type_ids"] = self.token_types[None, start:end].long()
            output = self._model(**inputs)[0]
            results.append(output.expand(end - start, -1) if self._scores else output[0])
        return torch.cat(results)
