"""The vision and audio encoders of a multimodal model, which run on `transformers` and give an item's embeddings."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from baton.engine.checkpoint.weights import Weights, digest
from baton.engine.distributed.tp_group import TPGroup
from baton.engine.models.architecture import Architecture
from baton.engine.multimodal.processor import MultiModalProcessor
from baton.engine.platform.device import SideStream
from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import InvalidTask
from baton.protocol.model_spec import WeightSource, source_changed
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

_PLAIN_ARGUMENTS = ("inputs_embeds", "position_ids", "attention_mask", "cache_position", "input_ids")


class _DecoderReached(Exception):
    """Stops the forward pass when it reaches the decoder, and carries the decoder's arguments."""


class MultiModalEncoder:
    """Its methods block, and it loads on first use unless `load` was called."""

    def __init__(self, folder: Path, architecture: Architecture, device: torch.device, max_image_tokens: int) -> None:
        self.processor = MultiModalProcessor(folder, architecture, max_image_tokens)
        self.row_bytes = 4 * architecture.shape.hidden_size * (1 + architecture.media.deepstack_layers)
        self.weights: Callable[[], WeightSource | None] = lambda: None
        """Returns the weights that are being served, which the embeddings must come from."""
        self._architecture = architecture
        self._device = device
        self._stream = SideStream(device)
        self._loaded: tuple[str, Any] | None = None

    def embed(self, content: Any, mm_item: MultiModalItem) -> bytes:
        """Encodes an image or audio into one float32 row for each of its placeholder tokens.

        Models differ in how they compute these rows, so the whole model runs, and is stopped when it calls its decoder.
        """
        if (source := self.weights()) is None:
            raise StartupError("the weights are released")
        if (loaded := self._loaded) is None or loaded[0] != source.digest:
            self.unload()
            if (loaded := self.load(Path(source.path)))[0] != source.digest:
                self.unload()
                raise source_changed(source)
        model = loaded[1]
        with self._stream.running(), torch.inference_mode():
            inputs = self.processor.inputs(content, mm_item.is_low, mm_item.num_frames).to(self._device, model.dtype)
            try:
                model(**inputs, use_cache=False)
            except _DecoderReached as reached:
                (given,), placeholder = reached.args, self._architecture.media.tokens[mm_item.modality].placeholder
                if not self._architecture.has_own_media_code:
                    _check_plain(given)
                rows = given["inputs_embeds"][0, inputs["input_ids"][0] == placeholder]
                return (
                    torch.cat([rows, *(given.get("deepstack_visual_embeds") or ())], 1).float().cpu().numpy().tobytes()
                )
        raise AssertionError("the model never called its decoder")

    def profile_run(self) -> None:
        """Encodes the largest image, so that the memory for it is measured."""
        try:
            self.embed(self.processor.largest_image(), MultiModalItem("", b"", False, 0, 0, 0))
        except torch.OutOfMemoryError:
            raise StartupError("the GPU has no room to encode the largest image; lower --max-image-tokens") from None
        except Exception as error:  # This is the model's own code, and the worker can still serve text.
            log.warning("no GPU memory is set aside for images, because a test image failed: %s", first_line(error))

    def load(self, folder: Path) -> tuple[str, Any]:
        """Loads the encoder, and returns the whole checkpoint's digest, as a text worker computes it, and the model."""
        from baton.engine.models.transformers_backend.builder import build, find_model_class

        architecture, weights = self._architecture, Weights(folder)
        model_class = find_model_class(architecture, folder)
        dtype = torch.float32 if self._device.type == "cpu" else weights.stored_dtype
        # A decoder with no layers costs nothing. Their tensors are still read, for the digest.
        config = copy.deepcopy(architecture.config)
        text = config.get_text_config()
        text.num_hidden_layers = 0
        with suppress(AttributeError):
            text.layer_types = text.layer_types and []
        text.hidden_size_per_layer_input = 0  # Gemma 4's embeddings for each layer go with the layers.
        model, placeholders = build(model_class, config, weights, dtype, None, TPGroup(), is_partial=True)
        if weights.problem:
            raise StartupError(weights.problem)
        width = architecture.shape.hidden_size
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        embeddings.forward = lambda ids: torch.zeros(*ids.shape, width, dtype=dtype, device=ids.device)
        embeddings.weight = head.weight = torch.nn.Parameter(torch.empty(0, dtype=dtype))
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = placeholders.real(tensor.data).to(self._device, copy=True)  # The files may change.
        model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        self._loaded = digest([weights.hashes], architecture.identity), model
        return self._loaded

    def unload(self) -> None:
        self._loaded = None


def _stop(_decoder: Any, _arguments: Any, options: dict[str, Any]) -> None:
    raise _DecoderReached(options)


def _check_plain(options: dict[str, Any]) -> None:
    """Refuses a decoder's arguments if they have more of an image than its embeddings, which a step cannot carry."""
    extra = [name for name, value in options.items() if isinstance(value, torch.Tensor | list | dict)]
    extra = [name for name in extra if name not in _PLAIN_ARGUMENTS or isinstance(options[name], dict)]
    extra += [name for name in ("position_ids", "attention_mask") if getattr(options.get(name), "ndim", 0) > 2]
    if extra or "inputs_embeds" not in options:
        raise InvalidTask(f"its decoder takes {(extra or ['no embeddings'])[0]} for images, which Baton cannot give it")
