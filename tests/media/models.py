"""Tiny vision models, a pipeline that makes sound, and what the libraries themselves make of them."""

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from peft import LoraConfig, get_peft_model_state_dict

from baton.benchmarks.figures.pipelines import TEXT_WIDTH, letter_tokenizer
from tests.support.tiny_models import VOCAB_SIZE, make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_LAYERS = {"intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.15}
_TEXT = _LAYERS | {"hidden_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32}
_TEXT |= {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 2048}
_VISION = _LAYERS | {"hidden_size": 32, "num_hidden_layers": 2, "image_size": 48, "patch_size": 8}
ROWS = 36
"""For each image."""


def save_vision_model(folder, family="llava", seed=0):
    torch.manual_seed(seed)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    own = {"text_config": _TEXT | {"model_type": "llama"}, "image_token_index": len(tokenizer) - 1}
    if family == "gemma3":
        own |= {"text_config": _TEXT | {"sliding_window": 21}, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(family, vision_config=dict(_VISION), **own)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options).save_pretrained(folder)
    return folder


class VisionOracle:
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def answer(self, *parts, tokens=12, beams=1, **options):
        """The prompt's length and the greedy tokens. A part is a string or an image."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)] or None
        inputs = self.processor(text=text, images=images, add_special_tokens=False, return_tensors="pt", **options)
        length = inputs["input_ids"].shape[1]
        written = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, num_beams=beams)
        return length, written[0, length:].tolist()


def save_image_adapter(folder, model):
    torch.manual_seed(1)
    pipeline = load_pipeline(model)
    pipeline.unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    pipeline.save_lora_weights(folder, unet_lora_layers=get_peft_model_state_dict(pipeline.unet))
    return folder


def load_pipeline(folder, kind=diffusers.DiffusionPipeline):
    pipeline = kind.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def save_flux(folder, kind=diffusers.FluxPipeline):
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    clip = _LAYERS | {"hidden_size": TEXT_WIDTH, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 1}
    t5 = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    blocks = {
        f"{way.lower()}_block_types": [f"{way}{coder}Block2D"] * 4
        for way, coder in [("Down", "Encoder"), ("Up", "Decoder")]
    }
    kind(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, shift_factor=0.1, **blocks),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=len(tokenizer), **clip)),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(tokenizer), **t5)),
        tokenizer_2=tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=TEXT_WIDTH,
            axes_dims_rope=(4, 4, 8),
        ),
    ).save_pretrained(folder)
    return folder


def save_sounding_pipeline(folder):
    """LTX-2, which makes a sound track with its frames."""
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    text = _TEXT | {"hidden_size": TEXT_WIDTH, "vocab_size": len(tokenizer), "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16}
    joins = heads | {"num_layers": 1, "num_learnable_registers": None}
    diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=8,
            block_out_channels=(16, 32, 64, 128),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_spatial_padding_mode="zeros",
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(num_res_blocks=1, ch_mult=(1, 1, 1)),
        text_encoder=transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**text)),
        tokenizer=tokenizer,
        connectors=diffusers.LTX2TextConnectors(
            caption_channels=TEXT_WIDTH,
            text_proj_in_factor=2,
            **{f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in joins.items()},
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            in_channels=8,
            out_channels=8,
            num_layers=1,
            caption_channels=TEXT_WIDTH,
            cross_attention_dim=32,
            audio_cross_attention_dim=32,
            **heads,
            **{f"audio_{name}": value for name, value in heads.items()},
        ),
        vocoder=LTX2Vocoder(hidden_channels=64),
    ).save_pretrained(folder)
    return folder
