"""One tensor-parallel rank's shard of a model: some of the heads, of the MLP's width and of the vocabulary."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional

from baton.engine.distributed.tp_group import TPGroup
from baton.engine.model_shape import ModelShape
from baton.runtime.startup import StartupError


class ShardSpec(NamedTuple):
    """Selects a shard of a tensor: it is split along `dim` into nearly equal pieces, and `wanted` are kept."""

    dim: int
    num_pieces: int
    wanted: range

    def span(self, size: int, pieces: range | None = None) -> range:
        pieces = pieces or self.wanted
        return range(size * pieces.start // self.num_pieces, size * pieces.stop // self.num_pieces)


def check_size(shape: ModelShape, size: int) -> None:
    def divides(count: int) -> bool:
        kv_heads = shape.num_kv_heads
        return shape.num_heads % count == shape.intermediate_size % count == 0 in (kv_heads % count, count % kv_heads)

    if not divides(size):
        sizes = ", ".join(str(count) for count in range(1, shape.num_heads + 1) if divides(count))
        raise StartupError(
            f"--tensor-parallel-size {size} does not divide the model's {shape.num_heads} heads, "
            f"{shape.num_kv_heads} KV heads and MLP width of {shape.intermediate_size}; use one of {sizes}"
        )


class Shard:
    def __init__(self, whole: ModelShape, tp_group: TPGroup) -> None:
        check_size(whole, tp_group.size)
        self.whole = whole
        self.tp_group = tp_group
        self.finest = math.gcd(whole.num_heads, whole.intermediate_size)
        """The finest split of a tensor. Every valid tensor-parallel size divides it, so all sizes hash the same pieces.
        """
        self.shape = replace(
            whole,
            num_heads=whole.num_heads // tp_group.size,
            num_kv_heads=len(self.kv_heads(tp_group.rank)),
            intermediate_size=whole.intermediate_size // tp_group.size,
        )

    def kv_heads(self, rank: int) -> range:
        """Returns a rank's KV heads. With more ranks than KV heads, neighbouring ranks replicate the same head."""
        return _pieces(self.whole.num_kv_heads, rank, self.tp_group.size)

    def spec(self, dim: int) -> ShardSpec:
        return ShardSpec(dim, self.finest, _pieces(self.finest, self.tp_group.rank, self.tp_group.size))

    @property
    def kv_spec(self) -> ShardSpec:
        return ShardSpec(0, self.whole.num_kv_heads, self.kv_heads(self.tp_group.rank))

    def join(self, own: torch.Tensor, total: int) -> torch.Tensor:
        """All-gathers the output of a column-parallel layer, of which each rank has computed its own shard."""
        size = self.tp_group.size
        if own.shape[-1] == total:
            return own
        if not own.shape[:-1].numel():
            return own.new_empty(*own.shape[:-1], total)
        widths = [total * (rank + 1) // size - total * rank // size for rank in range(size)]
        parts = self.tp_group.steps.gather(functional.pad(own, (0, max(widths) - own.shape[-1])))
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)


def _pieces(count: int, rank: int, size: int) -> range:
    first = rank * count // size
    return range(first, first + max(1, count // size))
