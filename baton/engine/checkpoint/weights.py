"""Reads a checkpoint's tensors by name, and identifies them by content."""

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
"""Without its sign, the bits of every infinity and NaN are at least this."""
_COMPARED_AT_ONCE = 1 << 22

HEAD = "lm_head.weight"


_WHOLE = ShardSpec(0, 1, range(1))


class _Entry(NamedTuple):
    path: Path
    name: str
    shape: torch.Size
    dtype: str

    def load(self) -> torch.Tensor:
        """Opened anew each time: pages of a mapping that stayed open would count as this process's memory."""
        try:
            with safe_open(self.path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(self.name)
        except (SafetensorError, OSError) as error:
            raise _unreadable(self.path, error) from None
        return tensor


Layout = set[tuple[str, tuple[int, ...], int, int]]
"""The name and shape of each tensor that a model has read, and the dimension and number of its pieces."""


class Weights:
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
        """Of each piece that has been read."""
        return [piece for _, piece in self._hashes]

    @property
    def problem(self) -> str:
        """What is wrong with the pieces that have been read, if anything. Ranks read different ones, and must agree."""
        if not self._not_finite:
            return ""
        return f"{min(self._not_finite)} in {self.folder} holds a NaN or an infinity; use a checkpoint that does not"

    @property
    def unread(self) -> set[str]:
        return self.shapes().keys() - {name for name, *_ in self.layout}

    def drop_tied_head(self) -> None:
        """For a config that ties the head to the embeddings. As in `transformers`, a head that differs stays."""
        if (head := self._entries.get(HEAD)) is None:
            return
        alike = [name for name, shape in self.shapes().items() if shape == head.shape and name != HEAD]
        if any(_are_equal(self.peek(HEAD), self.peek(name)) for name in alike):
            del self._entries[HEAD]
            self.num_parameters -= head.shape.numel()

    def forget(self, names: set[str]) -> None:
        """The model has turned out to have no use for these."""
        self._hashes = [entry for entry in self._hashes if entry[0] not in names]
        self.layout = {entry for entry in self.layout if entry[0] not in names}
        self._not_finite -= names

    def shapes(self) -> dict[str, torch.Size]:
        """Of the tensors that hold a model's own numbers."""
        kinds, is_quantized = (*_STORED, _FP8, _MXFP4), bool(self._quantization.method)
        floats = {name: entry.shape for name, entry in self._entries.items() if entry.dtype in kinds}
        return {name: shape for name, shape in floats.items() if not (is_quantized and _SCALES.fullmatch(name))}

    def drop_prefix(self, prefix: str) -> dict[str, str]:
        """For names that some checkpoints of a model start so, and others do not. Gives the names in this one."""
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
        """As that type, but for the FP8 matrices that a GPU keeps as they are."""
        return sum(
            entry.shape.numel() * (1 if entry.dtype == _FP8 and ".experts." not in name else dtype.itemsize)
            for name, entry in self._entries.items()
        )

    @property
    def staged_bytes(self) -> int:
        """What `transformers` needs of the host's memory to build a model: tensors that it cannot leave in a file."""
        copied = (entry for name, entry in self._entries.items() if entry.dtype not in _STORED or ".experts." in name)
        return self.stored_dtype.itemsize * sum(entry.shape.numel() for entry in copied)

    def find(self, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], torch.Tensor]]:
        """Yields each tensor whose name matches, as it is stored. These tensors do not become part of the digest."""
        for name, entry in self._entries.items():
            if match := pattern.fullmatch(name):
                yield match, entry.load()

    def peek(self, name: str) -> torch.Tensor:
        """A whole tensor, which does not count as read."""
        return dequantize(self._load(name, self._entries[name]))

    def read(self, name: str, *shape: int, cut: ShardSpec = _WHOLE) -> torch.Tensor:
        return dequantize(self.matrix(name, *shape, cut=cut))

    def matrix(self, name: str, *shape: int, cut: ShardSpec = _WHOLE) -> Weight:
        """Like `read`, but FP8 stays as it is. The result may still be backed by the file."""
        if (entry := self._entries.get(name)) is None:
            raise StartupError(f"{self.folder} has no tensor {name}; its weights do not match its config.json")
        if entry.shape != shape or entry.dtype not in (*_STORED, _FP8, _MXFP4):
            raise StartupError(
                f"{name} in {self.folder} is {entry.dtype} {list(entry.shape)}, "
                f"but config.json calls for floats {list(shape)}; use the config that came with the weights"
            )
        whole = self._load(name, entry)
        for piece in cut.wanted:
            hasher, part = xxhash.xxh3_128(f"{name} {piece}".encode()), _part(whole, cut, range(piece, piece + 1))
            for tensor in part[:2] if isinstance(part, Fp8Weight) else [part]:
                data = tensor.flatten().contiguous().view(torch.uint8).numpy()
                hasher.update(data.data)
                if not _is_finite(data, tensor.dtype) and not _CLIPPING_LIMIT.fullmatch(name):
                    self._not_finite.add(name)
            self._hashes.append((name, hasher.digest()))
        self.layout.add((name, shape, cut.dim, cut.num_pieces))
        self._num_read += entry.shape.numel()
        self._progress(min(1.0, self._num_read / self.num_parameters))
        return _part(whole, cut, cut.wanted)

    def read_as(self, layout: Layout) -> None:
        """Checks and hashes all that another checkpoint of the model gave."""
        for name, shape, dim, count in sorted(layout):
            self.matrix(name, *shape, cut=ShardSpec(dim, count, range(count)))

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


def _part(whole: Weight, cut: ShardSpec, pieces: range) -> Weight:
    if cut.num_pieces == 1:
        return whole
    if isinstance(whole, Fp8Weight):
        return whole.narrow(cut.dim, cut.span(whole.values.shape[cut.dim], pieces))
    span = cut.span(whole.shape[cut.dim], pieces)
    return whole.narrow(cut.dim, span.start, len(span))


def _is_finite(data: np.ndarray, dtype: torch.dtype) -> bool:
    """From a tensor's bytes, since the largest of some integers is found several times faster than that of floats."""
    first, size = _FIRST_NOT_FINITE[dtype], dtype.itemsize
    positive, negative = (int(data.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < first and negative < first + (1 << 8 * size - 1)


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    pieces = zip(*(each.flatten().split(_COMPARED_AT_ONCE) for each in (one, other)), strict=True)
    return one.shape == other.shape and all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pieces)


def _unreadable(path: Path, error: Exception) -> StartupError:
    return StartupError(f"cannot read {path} ({first_line(error)}); download it again")


def digest(hashes_of_ranks: list[list[bytes]], configuration: bytes) -> str:
    """Identifies the tensors that were read, whatever files they were in and however ranks shared them."""
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(set().union(*hashes_of_ranks))) + configuration)
