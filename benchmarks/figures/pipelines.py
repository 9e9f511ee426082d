"""Small diffusers pipelines with random weights, for where no trained one can be had. Tests use them too."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

TEXT_WIDTH = 32


def letter_tokenizer() -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return transformers.CLIPTokenizer({token: number for number, token in enumerate(tokens)}, [], model_max_length=77)


def save_image_pipeline(folder: Path, width: int = 16) -> Path:
    """Saves a Stable Diffusion pipeline whose default image size is 64 by 64."""
    torch.manual_seed(0)
    tokenizer, groups = letter_tokenizer(), {"norm_num_groups": 8, "layers_per_block": 1}
    text: dict[str, Any] = {"hidden_size": TEXT_WIDTH, "intermediate_size": 48, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            block_out_channels=[width] * 4,
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            **groups,
        ),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[2 * width, 4 * width],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            cross_attention_dim=TEXT_WIDTH,
            **groups,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def save_video_pipeline(folder: Path, width: int = 4, from_image: bool = False) -> Path:
    """Saves a Wan pipeline for text-to-video, or with `from_image` for image-to-video."""
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    text: dict[str, Any] = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    pipeline_class = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    pipeline_class(
        tokenizer=tokenizer,
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=len(tokenizer), **text)),
        vae=diffusers.AutoencoderKLWan(base_dim=width, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=width // 2,
            attention_head_dim=24,
            in_channels=36 if from_image else 16,
            text_dim=TEXT_WIDTH,
            ffn_dim=16 * width,
            num_layers=2,
        ),
    ).save_pretrained(folder)
    return folder
