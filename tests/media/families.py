"""Tiny models of the native multimodal families, with processors as their real checkpoints have them."""

import json
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers.video_utils import VideoMetadata

from baton.engine.multimodal.processor import load_processor
from tests.models.oracle import DELTA_NET, FAMILIES, QWEN_EXPERTS, edit_tensors
from tests.support.tiny_models import VOCAB_SIZE, make_tokenizer

_TEXT = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 16}
_TEXT |= {"num_key_value_heads": 2, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.15}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA_TOKENS = {name: f"<{name}>" for name in ("image_token", "boi_token", "eoi_token")}
_GEMMA4_TOKENS = _GEMMA_TOKENS | {name: f"<{name}>" for name in ("audio_token", "boa_token", "eoa_token")}
_GEMMA4_TOKENS |= {"video_token": "<|video|>"}
_KINDS = ("image", "audio", "video")
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 4, "initializer_range": 0.15}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 36}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"initializer_range": 0.15}
_GEMMA4_VISION = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
_GEMMA4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 24}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [128, 4], "initializer_range": 0.15}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)} | more}


MODELS = {
    "qwen2_vl": (
        "qwen2_vl",
        _mrope(2, 3, 3),
        {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4, "initializer_range": 0.15},
    ),
    "qwen2_5_vl": ("qwen2_5_vl", _mrope(2, 3, 3), _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _mrope(4, 2, 2) | QWEN_EXPERTS | {"mlp_only_layers": [1]},
        _QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": ("qwen3_5", DELTA_NET | _mrope(2, 2, 2, partial_rotary_factor=0.5), _QWEN3_VISION),
    "gemma3": (
        "gemma3",
        {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        _TOWER | {"image_size": 48, "patch_size": 8},
    ),
    "gemma4": ("gemma4", FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision"}, _GEMMA4_VISION),
}


def _template(image, audio="", video=""):
    return (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ '\\n' }}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else '{audio}' if part.type == 'audio' "
        f"else '{video}' if part.type == 'video' else part.text }}}}"
        "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def save_multimodal(folder, name, dtype=torch.float32, **text_options):
    model_type, text, vision = MODELS[name]
    named = _QWEN_TOKENS if "qwen" in name else _GEMMA_TOKENS if name == "gemma3" else _GEMMA4_TOKENS
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # As in Gemma's vocabulary, an image's padding merges with a newline.
    tokenizer.add_tokens(list(named.values()), special_tokens=True)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()}
    if "qwen" in name:
        tokenizer.chat_template = _template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in _KINDS))
        images = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "min_pixels": 64,
            "max_pixels": 4096,
        }
        parts, own = {}, ids
    elif name == "gemma3":
        tokenizer.chat_template = _template("<boi_token>")
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}}
        parts = {"image_seq_length": 36}
        own = {key.replace("_id", "_index"): value for key, value in ids.items()} | {"mm_tokens_per_image": 36}
    else:
        tokenizer.chat_template = _template("<image_token>", "<audio_token>", "<|video|>")
        images = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 140}
        parts = {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}}
        own = {f"{kind}_token_id": ids[f"{kind}_token_id"] for kind in _KINDS} | {"audio_config": dict(_GEMMA4_AUDIO)}
        text = text | {"pad_token_id": 5}
        tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=_TEXT | text | text_options, vision_config=dict(vision), **own
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # Ones and zeros would hide mistakes.
                parameter += 0.2 * torch.randn_like(parameter)
        model.get_output_embeddings().weight[list(ids.values())] *= 0.01  # A trained model never writes these.
    model.to(dtype).save_pretrained(folder)
    if name == "gemma4":  # Real checkpoints have projections for layers that share another's KV.
        unused = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(64, 64, dtype=dtype)}
        edit_tensors(folder, lambda tensors: tensors.update(unused))
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(saved | named))
    (folder / "processor_config.json").write_text(json.dumps(parts | {"image_processor": images}))
    return folder


class Video(NamedTuple):
    frames: list
    metadata: VideoMetadata


class VideoProcessor:
    """Stands in for those of `transformers`, which need torchvision. The text and positions are still theirs."""

    temporal_patch_size = merge_size = 2

    def __init__(self, image_processor):
        self._images = image_processor

    def __call__(self, videos, video_metadata, **_):
        made = [self._gemma(each) if "Gemma" in type(self._images).__name__ else self._qwen(each) for each in videos]
        joined = {key: torch.cat([each[key] for each in made]) for key in made[0]}
        return joined | {"video_metadata": video_metadata}

    def _gemma(self, frames):
        each = self._images(frames, max_soft_tokens=70, return_tensors="pt")
        return {
            "pixel_values_videos": each["pixel_values"],
            "video_position_ids": each["image_position_ids"],
            "num_frames_per_video": torch.tensor([len(frames)]),
            "num_soft_tokens_per_video": torch.as_tensor(each["num_soft_tokens_per_image"][:1]),
        }

    def _qwen(self, frames):
        """The frames must have a size that needs no resizing."""
        pixels = np.stack(frames + frames[-1:] * (len(frames) % 2)) / 255
        pixels = torch.tensor((pixels - self._images.image_mean) / self._images.image_std).float()
        time, height, width = len(pixels) // 2, pixels.shape[1] // 4, pixels.shape[2] // 4
        cut = pixels.view(time, 2, height // 2, 2, 4, width // 2, 2, 4, 3)
        patches = torch.einsum("tfhaywbxc->thwabcfyx", cut).reshape(time * height * width, -1)
        return {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([[time, height, width]])}


def _kind(part):
    return {str: "text", np.ndarray: "audio", Video: "video"}.get(type(part), "image")


class MultiModalOracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self.processor = load_processor(folder, self.model.config)
        self.processor.video_processor = VideoProcessor(self.processor.image_processor)

    def inputs(self, *parts):
        """A part is a string, an image, a `Video`, or float32 samples."""
        kinds = list(map(_kind, parts))
        content = [
            {"type": kind, "text": each if kind == "text" else ""} for kind, each in zip(kinds, parts, strict=True)
        ]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        media = {
            argument: found
            for argument, wanted in (("images", "image"), ("audio", "audio"))
            if (found := [each for kind, each in zip(kinds, parts, strict=True) if kind == wanted])
        }
        if videos := [each for each in parts if isinstance(each, Video)]:
            media |= {"videos": [each.frames for each in videos], "video_metadata": [each.metadata for each in videos]}
        return self.processor(text=text, add_special_tokens=False, return_tensors="pt", **media)

    def answer(self, *parts, tokens=12):
        """The prompt's length, the greedy tokens and their logprobs."""
        inputs = self.inputs(*parts)
        length = inputs["input_ids"].shape[1]
        written = self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        logprobs = torch.cat(written.logits).log_softmax(-1).max(-1).values
        return length, written.sequences[0, length:].tolist(), logprobs.tolist()
