"""What an engine holds in memory, and can swap or give up while it lives: weights, adapters and the KV pool."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from baton.engine.checkpoint.architecture import Architecture, read_architecture
from baton.engine.checkpoint.files import fetch
from baton.engine.checkpoint.shape import layer_parts
from baton.engine.core.scheduler import Chunk
from baton.engine.distributed.shard import Shard
from baton.engine.distributed.tp_group import ChangeAdapter, RankCommand, RunStep, SetWeights
from baton.engine.executor.gpu_memory import release_cached_memory, run_largest_steps
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kernels.interface import Backend
from baton.engine.kv_cache.tensors import KVCache, KVScales
from baton.engine.loader.kv_scales import float16_scales
from baton.engine.lora.adapter import LoRAAdapter, fetch_adapter, read_adapter
from baton.engine.models.interface import LoRATarget, Model
from baton.engine.models.llama import EMBEDDINGS, Llama
from baton.engine.multimodal.vision_encoder import VisionEncoder
from baton.engine.platform.device import current
from baton.engine.platform.host import collect_garbage, return_freed_memory
from baton.engine.settings import EngineSettings
from baton.engine.weights import HEAD, Layout, Weights, digest
from baton.protocol.jobs import Sample
from baton.protocol.model_spec import WeightSource, source_changed
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)


class Executor:
    """See `Holder` for its methods. Under tensor parallelism, the followers repeat each change."""

    def __init__(
        self,
        architecture: Architecture,
        settings: EngineSettings,
        shard: Shard,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        make_kernels: Callable[[], Backend[Any, Any]],
        tokenizer_json: str,
    ) -> None:
        self.kernels = make_kernels()
        self.cache = KVCache(
            shard.shape.num_layers, self.kernels.block_shape(shard.shape), kv_dtype, self.kernels.device
        )
        self.adapters: dict[str, object] = {}
        self.weights: WeightSource | None = None
        self.longest = self.num_blocks = 0
        self._tokenizer_json = tokenizer_json
        self.has_experts = False
        self.vision_encoder: VisionEncoder | None = None
        self._architecture = architecture
        self._settings = settings
        self._shard = shard
        self._team = shard.tp_group
        self._dtype = dtype
        self._make_kernels = make_kernels
        self._model: Model | None = None
        self._runner: ModelRunner | None = None
        self._kind: Any = None
        self._layout: Layout = set()
        self._unused: set[str] = set()
        self._targets: dict[str, LoRATarget] = {}

    @property
    def kv_encoding(self) -> str:
        return self.cache.encoding

    def load(self, weights: Weights) -> None:
        """Only this rank. Its digest is not known until all have `agree`d."""
        kernels: Any = self.kernels
        self.cache.scales = self._kv_scales(weights)
        if (architecture := self._architecture).is_native:
            if architecture.ties_head:
                weights.drop_tied_head()
            parts = layer_parts(architecture.config)
            self._model = Llama(kernels, self._shard, weights, parts, self.cache, self.longest)
        else:
            from baton.engine.models.transformers_backend.builder import (
                model_class,  # the native decoder need not spend the memory
            )
            from baton.engine.models.transformers_backend.model import TransformersModel

            self._kind = self._kind or model_class(architecture, weights)
            layout = self._layout_of(weights) if self._layout else set()
            self._model = TransformersModel(self._kind, architecture, kernels, self._shard, weights, self.cache, layout)
        self._targets, unread = self._model.targets, weights.unread
        if not self._layout:
            self._layout, self._unused = weights.layout, unread
        if unread and not self._team.rank:
            log.info("the model has no use for %d of the checkpoint's tensors, such as %s", len(unread), min(unread))

    def _kv_scales(self, weights: Weights) -> list[KVScales]:
        if self.cache.dtype.itemsize == 1:
            return weights.kv_scales(self.cache.num_layers)
        if self.cache.dtype == torch.float16 and self.kernels.activations == torch.float32:
            return float16_scales(weights, self._architecture)
        return [KVScales()] * self.cache.num_layers

    def _layout_of(self, weights: Weights) -> Layout:
        """What to read of a later checkpoint: as of the first, but of a tied head and embeddings, what it has."""
        tied = {HEAD, EMBEDDINGS}
        if self._kind:
            from baton.engine.models.transformers_backend.builder import tied_names

            tied = tied_names(self._kind)
            weights.drop_prefix(f"{self._kind.base_model_prefix}.")
        if not self._architecture.ties_head:
            return self._layout
        weights.drop_tied_head()
        endings = tuple(f".{name}" for name in tied)
        before = {entry for entry in self._layout if f".{entry[0]}".endswith(endings)}
        now = {name for name in weights.shapes() if f".{name}".endswith(endings)} - self._unused
        if not (before and now):
            return self._layout
        _, shape, dim, pieces = min(before)
        added = {(name, shape, dim, pieces) for name in now - {entry[0] for entry in before}}
        return self._layout - {entry for entry in before if entry[0] not in now} | added

    def agree(self, weights: Weights) -> WeightSource:
        if problem := max(self._team.share(weights.problem, str)):
            raise StartupError(problem)
        pieces = self._team.share(weights.hashes, list[bytes])
        self.weights = WeightSource(str(weights.folder.absolute()), digest=digest(pieces, self._architecture.identity))
        return self.weights

    def start(self, num_blocks: int, warms_up: bool = True) -> ModelRunner:
        self.stop()
        self.num_blocks = num_blocks
        self.cache.allocate(num_blocks)
        return self._compile(warms_up)

    def _compile(self, warms_up: bool = True) -> ModelRunner:
        assert self._model
        settings = self._settings
        runner = self._runner = ModelRunner(
            self.kernels,
            self._model,
            self.adapters,
            self._shard,
            self.cache,
            self.longest,
            settings.block_size,
            self._architecture.image_token,
        )
        if warms_up and self.kernels.device.type == "cuda":
            run_largest_steps(runner, settings, self.longest, self._shard.whole.vocab_size, self.cache.spare_block)
        return runner

    def try_out(self) -> None:
        from baton.engine.models.transformers_backend.batch_isolation import BLOCKS, check_isolation

        assert self._model
        is_exact = self.kernels.activations == torch.float32 and self.cache.dtype.itemsize > 1
        check_isolation(self.start(BLOCKS, warms_up=False).forward, self._architecture, is_exact)
        self.has_experts = bool(self._model.routing)

    def stop(self) -> None:
        self._runner = None
        self.cache.free()

    def launch(self, chunks: list[Chunk]) -> Callable[[], list[Sample]]:
        assert self._runner
        return self._runner(chunks)

    def follow(self, order: RankCommand) -> None:
        if isinstance(order, RunStep):
            assert self._runner
            self._runner.follow(order)
        elif isinstance(order, SetWeights):
            with suppress(StartupError):  # the leader has heard of it
                self._hold(order)
        elif order.folder is None:
            del self.adapters[order.digest]
        elif (adapter := self.read_adapter(WeightSource(order.folder))).digest == order.digest:
            self.adapters[order.digest] = self.kernels.adapter(adapter.sites)
        else:
            raise StartupError(f"the adapter in {order.folder} changed while the ranks were reading it")

    def check(self, source: WeightSource) -> WeightSource:
        folder = fetch(source.path, source.revision, code=self._settings.trust_remote_code)
        ours, theirs = self._architecture.essentials, read_architecture(folder, self._settings).essentials
        for key, value in ours.items():
            if theirs.get(key) != value:
                raise StartupError(
                    f"{source.path} is of another shape: its {key} is {theirs.get(key)}, and the served model's {value}"
                )
        self._check_tokenizer(folder / "tokenizer.json")
        weights = Weights(folder)
        self._kv_scales(weights)
        weights.read_as(self._layout_of(weights))
        if weights.problem:
            raise StartupError(weights.problem)
        return _pinned(source, folder, digest([weights.hashes], self._architecture.identity))

    def _check_tokenizer(self, path: Path) -> None:
        try:
            theirs = Tokenizer.from_file(str(path)).get_vocab() if path.exists() else {}
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"cannot read {path} ({first_line(error)}); save the checkpoint again") from None
        ours = {number: token for token, number in Tokenizer.from_str(self._tokenizer_json).get_vocab().items()}
        if any(ours.get(number, token) != token for token, number in theirs.items()):
            raise StartupError(f"{path} has another vocabulary than the served model; start new workers for it")

    def hold(self, source: WeightSource | None, has_kv: bool) -> None:
        if source and source.digest != (self.weights and self.weights.digest):
            source = WeightSource(str(fetch(source.path, source.revision).absolute()), digest=source.digest)
        self._team.control.send(order := SetWeights(source, has_kv))
        self._hold(order)

    def _hold(self, order: SetWeights) -> None:
        self.stop()
        source = order.source
        try:
            with current(self.kernels.device):
                if not (source and self.weights and source.digest == self.weights.digest):
                    self._drop_weights()
                    if source:
                        self._reload(source)
                if self._model and order.has_kv:
                    # A rank that has no room must say so before the others wait for it in a step.
                    self._together(lambda: self.cache.allocate(self.num_blocks))
                    self._together(self._compile)
        finally:
            self._return_memory()

    def _reload(self, source: WeightSource) -> None:
        opened: list[Weights] = []

        def read() -> None:
            opened.append(Weights(Path(source.path)))
            self.load(opened[0])

        try:
            self._together(read)
            if self.agree(opened[0]).digest != source.digest:
                raise source_changed(source)
        except StartupError:
            self._drop_weights()
            raise

    def _together(self, work: Callable[[], object]) -> None:
        """It fails on all ranks if it fails on any."""
        problem = ""
        try:
            work()
        except StartupError as error:
            problem = str(error)
        except (MemoryError, torch.OutOfMemoryError):
            problem = "there is not enough free memory; free some, and try again"
        if problem := max(self._team.share(problem, str)):
            self.stop()
            raise StartupError(problem)

    def _drop_weights(self) -> None:
        self._model = self.weights = None
        if self.vision_encoder:
            self.vision_encoder.forget()
        self._return_memory()
        self._together(lambda: setattr(self, "kernels", self._make_kernels()))
        self._return_memory()

    def _return_memory(self) -> None:
        collect_garbage()
        if self.kernels.device.type == "cuda":
            release_cached_memory()
        return_freed_memory()

    def read_adapter(self, source: WeightSource) -> LoRAAdapter:
        return read_adapter(fetch_adapter(source.path, source.revision), self._targets, self._dtype)

    def check_adapter(self, source: WeightSource) -> WeightSource:
        adapter = self.read_adapter(source)
        return _pinned(source, adapter.folder, adapter.digest)

    def add_adapter(self, adapter: LoRAAdapter) -> None:
        self._team.control.send(ChangeAdapter(adapter.digest, str(adapter.folder.absolute())))
        self.adapters[adapter.digest] = self.kernels.adapter(adapter.sites)

    def drop_adapter(self, digest: str) -> None:
        self._team.control.send(ChangeAdapter(digest, None))
        del self.adapters[digest]


def _pinned(source: WeightSource, folder: Path, content: str) -> WeightSource:
    """So that a worker that joins later finds the same: in another directory, or after a branch has moved."""
    is_local = folder == Path(source.path).expanduser()
    return (
        WeightSource(str(folder.absolute()), digest=content)
        if is_local
        else WeightSource(source.path, folder.name, content)
    )
