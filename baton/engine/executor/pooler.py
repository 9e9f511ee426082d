"""Turns the hidden states of a text's tokens into its embedding or its score."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional

from baton.engine.checkpoint.pooling import DenseModule, PoolingConfig, PoolingMode
from baton.engine.models.pooling.interface import HeadLayer
from baton.runtime.startup import StartupError, first_line


class Pooler:
    """It works in float64 after the pooling, so that the other texts in a step do not change a result's rounding."""

    def __init__(self, config: PoolingConfig, folder: Path, hidden_size: int, device: torch.device) -> None:
        self.config = config
        self.dimensions = 1 if config.task == "score" else hidden_size * len(config.modes)
        self._dense = []
        for module in config.dense:
            self._dense.append(_read_dense(folder, module, self.dimensions, device))
            self.dimensions = module.out_features

    def __call__(self, texts: list[torch.Tensor], head: tuple[HeadLayer, ...]) -> torch.Tensor:
        """Returns a row for each text, before any truncation or activation."""
        pooled = [torch.stack([_pool(mode, rows.float()) for rows in texts]) for mode in self.config.modes]
        x = torch.cat(pooled, 1).double()
        for weight, bias, has_tanh in (*head, *self._dense):
            x = functional.linear(x, weight.double(), None if bias is None else bias.double())
            x = x.tanh() if has_tanh else x
        return x


def _pool(mode: PoolingMode, rows: torch.Tensor) -> torch.Tensor:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len_tokens":
            return rows.sum(0).div_(len(rows) ** 0.5)
        case "weightedmean":
            weights = torch.arange(1, len(rows) + 1, dtype=rows.dtype, device=rows.device)
            return (rows * weights[:, None]).sum(0) / weights.sum()


def _read_dense(folder: Path, module: DenseModule, inputs: int, device: torch.device) -> HeadLayer:
    path = folder / module.folder / "model.safetensors"
    try:
        tensors = {name: each.to(device, torch.float64) for name, each in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"cannot read {path} ({first_line(error)}); Baton needs all weights as safetensors"
        ) from None
    if getattr(weight := tensors.get("linear.weight"), "shape", None) != (module.out_features, inputs):
        raise StartupError(f"{path} has no linear.weight of the shape {[module.out_features, inputs]}")
    assert weight is not None
    return HeadLayer(weight, tensors.get("linear.bias"), module.activation_function.endswith("Tanh"))
