"""Launches the kernels of `triton_rows.py`. They serve every attention back end."""

import torch
from triton import cdiv, next_power_of_2

from baton.engine.kernels.gpu import triton_rows
from baton.engine.kernels.gpu.step import DeviceStep
from baton.engine.kernels.interface import AttentionLayer

_ACTIVATION_TILE = 1024
_TILE_HEADS = 16


def norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    if len(x):
        triton_rows.norm[(len(x),)](x, weight, out, eps, width, next_power_of_2(width), num_warps=8)
    return out


def activate(gate_up: torch.Tensor) -> torch.Tensor:
    """Computes `silu(gate) * up`."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    triton_rows.activate[len(out), cdiv(width, _ACTIVATION_TILE)](gate_up, out, width, _ACTIVATION_TILE)
    return out


def rotate_and_store(qkv: torch.Tensor, layer: AttentionLayer, step: DeviceStep) -> None:
    """Applies QK norm and RoPE, in place for the queries, and writes the keys and values to the KV cache."""
    shape, scales = layer.shape, layer.kv_scales
    triton_rows.rotate_and_store[len(qkv), cdiv(shape.num_heads + 2 * shape.num_kv_heads, _TILE_HEADS)](
        *(qkv, layer.blocks, qkv if layer.rotations is None else layer.rotations),
        *(*(layer.head_norms or (qkv, qkv)), step.positions, step.slots, 1 / scales.key, 1 / scales.value),
        rotates=layer.rotations is not None,
        eps=shape.norm_eps,
        has_norms=layer.head_norms is not None,
        limit=torch.finfo(layer.blocks.dtype).max if layer.blocks.dtype.itemsize == 1 else 0.0,
        heads=shape.num_heads,
        kv_heads=shape.num_kv_heads,
        half=shape.head_size // 2,
        tile_heads=_TILE_HEADS,
        tile_half=next_power_of_2(shape.head_size // 2),
    )
