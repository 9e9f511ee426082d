"""Reads a checkpoint's tensors by name, and identifies them by content."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from engine.checkpoint import weight_files
from protocol.startup import StartupError, first_line

_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Cut(NamedTuple):
    """Some of the nearly equal pieces into which a tensor falls along one dimension."""

    dim: int
    num_pieces: int
    wanted: range


_WHOLE = Cut(0, 1, range(1))


class Weights:
    def __init__(self, folder: Path, progress: Callable[[float], None] = lambda _: None) -> None:
        self._folder = folder
        self._progress = progress
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._dtypes: dict[str, str] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                        entry = file.get_slice(name)
                        self._files[name] = path
                        self._shapes[name] = torch.Size(entry.get_shape())
                        self._dtypes[name] = entry.get_dtype()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path} ({first_line(error)}); download it again") from None
        self.num_parameters = sum(shape.numel() for shape in self._shapes.values())
        self._num_read = 0
        self.hashes: list[bytes] = []
        """Of each piece that has been read."""

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type of the largest tensor."""
        largest = max(self._shapes, key=lambda name: self._shapes[name].numel(), default="")
        return _STORED.get(self._dtypes.get(largest, ""), torch.float32)

    def read(self, name: str, *shape: int, cut: Cut = _WHOLE) -> torch.Tensor:
        if name not in self:
            raise StartupError(f"{self._folder} has no tensor {name}; its weights do not match its config.json")
        if self._shapes[name] != shape or self._dtypes[name] not in _STORED:
            raise StartupError(
                f"{name} in {self._folder} is {self._dtypes[name]} {list(self._shapes[name])}, "
                f"but config.json calls for floats {list(shape)}; use the config that came with the weights"
            )
        dim, count, wanted = cut
        bounds = [shape[dim] * piece // count for piece in range(wanted.start, wanted.stop + 1)]
        # Opened anew each time: pages of a mapping that stayed open would count as this process's memory.
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_slice(name)[(*[slice(None)] * dim, slice(bounds[0], bounds[-1]))]
        for piece, (start, end) in zip(wanted, pairwise(bounds), strict=True):
            hasher = xxhash.xxh3_128(f"{name} {piece}".encode())
            hasher.update(
                tensor.narrow(dim, start - bounds[0], end - start).flatten().contiguous().view(torch.uint8).numpy().data
            )
            self.hashes.append(hasher.digest())
        self._num_read += self._shapes[name].numel()
        self._progress(min(1.0, self._num_read / self.num_parameters))
        return tensor


def digest(hashes_of_ranks: list[list[bytes]], configuration: bytes) -> str:
    """Identifies the tensors that were read, whatever files they were in and however ranks shared them."""
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(set().union(*hashes_of_ranks))) + configuration)
