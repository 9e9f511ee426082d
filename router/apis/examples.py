"""The requests that /docs fills in. Each is short, and works as it is, unless it needs a checkpoint of the user's."""

import base64
import io
import wave
from typing import NamedTuple

from baton.protocol.workers import MediaRole, ModelTask
from baton.router.validation import Json

_QUESTION = "What is the capital of France?"
_ANSWER = "Paris is the capital of France."
_SAID = {"role": "user", "content": _QUESTION}
_SCENE = "A lighthouse at dawn"
_BLACK_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)


def _silence() -> str:
    """Returns a twentieth of a second of silence, as a data URL."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x80" * 400)
    return f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"


class Example(NamedTuple):
    body: Json
    role: MediaRole | None = None
    """The pool whose model the request names. Without one, it names a language model."""
    uploads: tuple[str, ...] = ()
    """The fields that are files when the request is sent as a form."""
    names_model: bool = True
    task: ModelTask = "generate"


_VIDEO = Example({"prompt": _SCENE, "seconds": 1}, "video", ("input_reference",))

EXAMPLES = {
    "/v1/completions": Example({"prompt": "The capital of France is", "max_tokens": 16}),
    "/v1/chat/completions": Example({"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64}),
    "/tokenize": Example({"prompt": _QUESTION, "return_token_strs": True}),
    "/detokenize": Example({"tokens": [100, 101, 102]}),
    "/v1/responses": Example({"input": _QUESTION, "max_output_tokens": 64}),
    "/v1/responses/input_tokens": Example({"input": _QUESTION}),
    "/v1/conversations": Example({"items": [_SAID]}, names_model=False),
    "/v1/conversations/{conversation_id}": Example({"metadata": {"topic": "France"}}, names_model=False),
    "/v1/conversations/{conversation_id}/items": Example({"items": [_SAID]}, names_model=False),
    "/v1/embeddings": Example({"input": [_QUESTION]}, task="embed"),
    "/v1/rerank": Example({"query": _QUESTION, "documents": [_SCENE, _ANSWER]}, task="score"),
    "/v1/score": Example({"text_1": _QUESTION, "text_2": [_SCENE, _ANSWER]}, task="score"),
    "/v1/files": Example({"purpose": "batch"}, None, ("file",), names_model=False),
    "/v1/batches": Example({"input_file_id": "file-123", "endpoint": "/v1/chat/completions"}, names_model=False),
    "/v1/messages": Example({"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64}),
    "/v1/messages/count_tokens": Example({"messages": [{"role": "user", "content": _QUESTION}]}),
    "/v1/audio/transcriptions": Example({"file": _silence()}, "transcribe", ("file",)),
    "/v1/audio/speech": Example({"input": "Good morning."}, "speak"),
    "/v1/images/generations": Example({"prompt": _SCENE}, "image"),
    "/v1/images/edits": Example({"prompt": _SCENE, "image": [_BLACK_SQUARE]}, "image", ("image", "mask")),
    "/v1/videos/generations": _VIDEO,
    "/v1/videos": _VIDEO,
    "/update_weights": Example({"model_path": "/checkpoints/step-100", "weight_version": "100"}),
    "/release_memory": Example({"tags": ["weights", "kv_cache"]}),
    "/resume_memory": Example({"tags": ["weights", "kv_cache"]}),
    "/flush_cache": Example({}),
    "/abort_request": Example({"request_id": "chatcmpl-123"}),
    "/load_lora_adapter": Example({"lora_name": "my-adapter", "lora_path": "/adapters/my-adapter"}),
    "/unload_lora_adapter": Example({"lora_name": "my-adapter"}),
}
"""The example of each route that has a body, by its path."""
