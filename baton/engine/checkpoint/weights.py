"""Reads a checkpoint's tensors by name, and hashes them into the weights' digest."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from baton.engine.checkpoint.files import quantization_of, read_json, weight_files
from baton.engine.distributed.shard import ShardSpec
from baton.engine.quantization.formats import Fp8Weight, Weight, dequantize, dequantize_mxfp4
from baton.runtime.startup import StartupError, first_line

_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_FP8, _MXFP4 = "F8_E4M3", "MXFP4"
_SCALES = re.compile(r".*(\.weight_scale(_inv)?|\.(input|activation|output|k|v|kv)_scale|\.input_scale_ub)")
_CLIPPING_LIMIT = re.compile(r".*\.(input|output)_(min|max)")
"""Gemma 4's encoders store an infinity there for a projection that is not clipped."""
_FIRST_NOT_FINITE = {
    torch.float32: 0x7F800000,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float8_e4m3fn: 0x7F,
}
"""For each dtype, the smallest bit pattern of an infinity or a NaN, without the sign bit."""
_COMPARED_AT_ONCE = 1 << 22

HEAD = "lm_head.weight"


_WHOLE = ShardSpec(0, 1, range(1))


class _Entry(NamedTuple):
    path: Path
    name: str
    shape: torch.Size
    dtype: str

    def load(self) -> torch.Tensor:
        """Opens the file each time, because the pages of a lasting mapping would count as this process's memory."""
        try:
            with safe_open(self.path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(self.name)
        except (SafetensorError, OSError) as error:
            raise _unreadable(self.path, error) from None
        return tensor


Layout = set[tuple[str, tuple[int, ...], int, int]]
"""The name and shape of each tensor that a model has read, with its shard dimension and its number of pieces."""


class Weights:
    """A checkpoint's safetensors files. It checks and hashes each tensor as the model reads it."""

    def __init__(self, folder: Path, progress: Callable[[float], None] = lambda _: None) -> None:
        self.folder = folder
        self._progress = progress
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                        found = file.get_slice(name)
                        self._add(_Entry(path, name, torch.Size(found.get_shape()), found.get_dtype()))
            except (SafetensorError, OSError) as error:
                raise _unreadable(path, error) from None
        self._quantization = quantization_of(str(folder), read_json(folder / "config.json"))
        for name, entry in list(self._entries.items()) if self._quantization.method == "mxfp4" else ():
            if name.endswith("_blocks") and len(entry.shape) == 4:
                shape = torch.Size([entry.shape[0], 32 * entry.shape[2], entry.shape[1]])
                del self._entries[name]
                self._entries[name.removesuffix("_blocks")] = entry._replace(shape=shape, dtype=_MXFP4)
        self._num_read = 0
        self.num_parameters = sum(entry.shape.numel() for entry in self._entries.values())
        self._hashes: list[tuple[str, bytes]] = []
        self.layout: Layout = set()
        self._not_finite: set[str] = set()
        self._stored_names: dict[str, str] | None = None

    def _add(self, entry: _Entry) -> None:
        first = self._entries.setdefault(entry.name, entry)
        if first is not entry and not _are_equal(first.load(), entry.load()):
            raise StartupError(
                f"{self.folder} has one {entry.name} in {first.path.name} and another in {entry.path.name}; "
                "remove the file that is left from an earlier save"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def hashes(self) -> list[bytes]:
        """The hash of each piece of a tensor that has been read."""
        return [piece for _, piece in self._hashes]

    @property
    def problem(self) -> str:
        """The error in the pieces read so far, or "". Each rank reads other pieces, so the ranks must share this."""
        if not self._not_finite:
            return ""
        return f"{min(self._not_finite)} in {self.folder} holds a NaN or an infinity; use a checkpoint that does not"

    @property
    def unread(self) -> set[str]:
        return self.shapes().keys() - {name for name, *_ in self.layout}

    def drop_tied_head(self) -> None:
        """Drops an LM head that equals the embeddings it is tied to. As in `transformers`, one that differs stays."""
        if (head := self._entries.get(HEAD)) is None:
            return
        alike = [name for name, shape in self.shapes().items() if shape == head.shape and name != HEAD]
        if any(_are_equal(self.peek(HEAD), self.peek(name)) for name in alike):
            del self._entries[HEAD]
            self.num_parameters -= head.shape.numel()

    def mark_unused(self, names: set[str]) -> None:
        """Takes tensors out of the digest and the layout, because the model has turned out not to use them."""
        self._hashes = [entry for entry in self._hashes if entry[0] not in names]
        self.layout = {entry for entry in self.layout if entry[0] not in names}
        self._not_finite -= names

    def shapes(self) -> dict[str, torch.Size]:
        """Returns the shapes of the floating-point tensors, without the quantization scales."""
        kinds, is_quantized = (*_STORED, _FP8, _MXFP4), bool(self._quantization.method)
        floats = {name: entry.shape for name, entry in self._entries.items() if entry.dtype in kinds}
        return {name: shape for name, shape in floats.items() if not (is_quantized and _SCALES.fullmatch(name))}

    def drop_prefix(self, prefix: str) -> dict[str, str]:
        """Strips a prefix that only some checkpoints of a model use, and maps the new names to the stored ones."""
        if self._stored_names is None:
            self._stored_names = {name.removeprefix(prefix): name for name in self._entries}
            self._entries = {name.removeprefix(prefix): entry for name, entry in self._entries.items()}
        return self._stored_names

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type of the largest tensor that is not quantized."""
        plain = (entry for entry in self._entries.values() if entry.dtype in _STORED)
        largest = max(plain, key=lambda entry: entry.shape.numel(), default=None)
        return _STORED[largest.dtype] if largest else torch.float32

    def device_bytes(self, dtype: torch.dtype) -> int:
        """Returns the size of the weights on a GPU, which holds them as `dtype` but keeps dense FP8 matrices in FP8."""
        return sum(
            entry.shape.numel() * (1 if entry.dtype == _FP8 and ".experts." not in name else dtype.itemsize)
            for name, entry in self._entries.items()
        )

    @property
    def staged_bytes(self) -> int:
        """The host memory that `transformers` needs to build the model, for tensors that cannot stay memory-mapped."""
        copied = (entry for name, entry in self._entries.items() if entry.dtype not in _STORED or ".experts." in name)
        return self.stored_dtype.itemsize * sum(entry.shape.numel() for entry in copied)

    def find(self, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], torch.Tensor]]:
        """Yields each tensor whose name matches, as it is stored. These tensors do not become part of the digest."""
        for name, entry in self._entries.items():
            if match := pattern.fullmatch(name):
                yield match, entry.load()

    def peek(self, name: str) -> torch.Tensor:
        """Returns a whole tensor, without adding it to the digest or the layout."""
        return dequantize(self._load(name, self._entries[name]))

    def read(self, name: str, *shape: int, spec: ShardSpec = _WHOLE) -> torch.Tensor:
        return dequantize(self.matrix(name, *shape, spec=spec))

    def matrix(self, name: str, *shape: int, spec: ShardSpec = _WHOLE) -> Weight:
        """Reads a shard of a tensor, and leaves FP8 quantized. The result may still be backed by the file."""
        if (entry := self._entries.get(name)) is None:
            raise StartupError(f"{self.folder} has no tensor {name}; its weights do not match its config.json")
        if entry.shape != shape or entry.dtype not in (*_STORED, _FP8, _MXFP4):
            raise StartupError(
                f"{name} in {self.folder} is {entry.dtype} {list(entry.shape)}, "
                f"but config.json calls for floats {list(shape)}; use the config that came with the weights"
            )
        whole = self._load(name, entry)
        for piece in spec.wanted:
            hasher, part = xxhash.xxh3_128(f"{name} {piece}".encode()), _slice(whole, spec, range(piece, piece + 1))
            for tensor in part[:2] if isinstance(part, Fp8Weight) else [part]:
                data = tensor.flatten().contiguous().view(torch.uint8).numpy()
                hasher.update(data.data)
                if not _is_finite(data, tensor.dtype) and not _CLIPPING_LIMIT.fullmatch(name):
                    self._not_finite.add(name)
            self._hashes.append((name, hasher.digest()))
        self.layout.add((name, shape, spec.dim, spec.num_pieces))
        self._num_read += entry.shape.numel()
        self._progress(min(1.0, self._num_read / self.num_parameters))
        return _slice(whole, spec, spec.wanted)

    def read_as(self, layout: Layout) -> None:
        """Checks and hashes the tensors in a layout, which comes from another checkpoint of the same model."""
        for name, shape, dim, count in sorted(layout):
            self.matrix(name, *shape, spec=ShardSpec(dim, count, range(count)))

    def _load(self, name: str, entry: _Entry) -> Weight:
        if entry.dtype in _STORED:
            return entry.load()
        suffixes = ["_scales"] if entry.dtype == _MXFP4 else ["_scale_inv", "_scale"]
        if not (found := [self._entries[name + suffix] for suffix in suffixes if name + suffix in self]):
            raise StartupError(f"{name} in {self.folder} is {entry.dtype} and has no scales; download it again")
        values, scales = entry.load(), found[0].load()
        if entry.dtype == _MXFP4 and scales.shape == values.shape[:-1]:
            return dequantize_mxfp4(values, scales)
        if values.ndim == 2 and scales.is_floating_point():
            outputs, inputs = values.shape
            for rows, group in filter(None, [self._quantization.block, (outputs, inputs), (1, inputs)]):
                counts = -(-outputs // rows), -(-inputs // group)
                if scales.numel() == counts[0] * counts[1]:
                    return Fp8Weight(values, scales.float().view(counts)[torch.arange(outputs) // rows], group)
        raise StartupError(
            f"Baton cannot load {name} in {self.folder}, which is {entry.dtype} {list(values.shape)} with scales "
            f"{list(scales.shape)}; use the unquantized model"
        )


def _slice(whole: Weight, spec: ShardSpec, pieces: range) -> Weight:
    if spec.num_pieces == 1:
        return whole
    if isinstance(whole, Fp8Weight):
        return whole.narrow(spec.dim, spec.span(whole.values.shape[spec.dim], pieces))
    span = spec.span(whole.shape[spec.dim], pieces)
    return whole.narrow(spec.dim, span.start, len(span))


def _is_finite(data: np.ndarray, dtype: torch.dtype) -> bool:
    """Checks a tensor's bits as integers, because their maximum is found several times faster than that of floats."""
    first, size = _FIRST_NOT_FINITE[dtype], dtype.itemsize
    positive, negative = (int(data.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < first and negative < first + (1 << 8 * size - 1)


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    pieces = zip(*(each.flatten().split(_COMPARED_AT_ONCE) for each in (one, other)), strict=True)
    return one.shape == other.shape and all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pieces)


def _unreadable(path: Path, error: Exception) -> StartupError:
    return StartupError(f"cannot read {path} ({first_line(error)}); download it again")


def digest(hashes_of_ranks: list[list[bytes]], configuration: bytes) -> str:
    """Computes the weights' digest, which depends neither on the files' layout nor on the tensor-parallel size."""
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(set().union(*hashes_of_ranks))) + configuration)
