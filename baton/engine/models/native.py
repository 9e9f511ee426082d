"""What the engine needs from the class of a native model, whether that is a decoder or an encoder."""

from typing import Any, ClassVar

import torch

from baton.engine.models.interface import LoRATarget, StepMedia
from baton.engine.models.layers.scope import ModelContext, Rows
from baton.engine.models.media import MediaInputs


class NativeModel:
    is_hashed_in_pieces: ClassVar[bool] = False
    """Whether the weights' digest has the Llama family's form. Otherwise it is that of the transformers back end."""

    @classmethod
    def media_inputs(cls, config: Any) -> MediaInputs | None:
        """A family whose images or audio are more than plain rows of embeddings says here how it takes them."""
        return None

    def __init__(self, context: ModelContext, whole_config: Any) -> None:
        self.config = whole_config.get_text_config()
        self.kernels = context.kernels
        self.targets: dict[str, LoRATarget] = context.targets
        self.routing: list[torch.Tensor] = context.routing
        self.media: StepMedia | None = None

    def forward(self) -> Rows:
        raise NotImplementedError
