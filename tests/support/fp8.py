"""Quantizes a tiny checkpoint in the forms in which FP8 is published."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_CHANNELS = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}}
FORMS = {  # the outputs and inputs that share a scale, its name, and the config
    "blocks": ((40, 32), "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [40, 32]}),
    "rows": ((1, 10**6), "weight_scale", {"quant_method": "compressed-tensors", **_CHANNELS}),
    "whole": ((10**6, 10**6), "weight_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
}


def save_fp8(folder, model, form):
    """Returns the folders of the FP8 checkpoint and of a float32 one that holds the same numbers."""
    (height, width), scale_name, quantization = FORMS[form]
    narrow, wide = {}, {}
    for name, tensor in load_file(model / "model.safetensors").items():
        narrow[name], wide[name] = tensor, tensor.float()
        if name.endswith("_proj.weight"):
            blocks = [row.split(width, 1) for row in wide[name].clone().split(height)]
            scales = torch.tensor([[block.abs().max() / 448 for block in row] for row in blocks])
            each = scales[torch.arange(len(tensor)) // height][:, torch.arange(tensor.shape[1]) // width]
            narrow[name] = (tensor / each).to(torch.float8_e4m3fn)
            wide[name] = narrow[name].float() * each
            narrow[name.replace("weight", scale_name)] = scales.reshape(()) if form == "whole" else scales
            narrow |= {name.replace("weight", "input_scale"): torch.tensor(0.1)} if form == "whole" else {}
    folders = [shutil.copytree(model, folder / kind) for kind in ("narrow", "wide")]
    for target, tensors in zip(folders, (narrow, wide), strict=True):
        save_file(tensors, target / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": quantization}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def save_with_kv_scales(folder, model, names=("self_attn.k_scale", "self_attn.v_scale")):
    """Two checkpoints that compute what the model does, but with far larger keys and values. The second has scales."""
    tensors, scales = load_file(model / "model.safetensors"), {}
    for name in tensors:
        factors = {"q_proj": 2**-9, "k_proj": 2**9, "v_proj": 2**10, "o_proj": 2**-10}
        tensors[name] = tensors[name] * factors.get(name.split(".")[-2], 1)
        if name.endswith("k_proj.weight"):
            layer = name.removesuffix("self_attn.k_proj.weight")
            scales |= {layer + each: torch.tensor(scale) for each, scale in zip(names, (21.0, 37.0), strict=False)}
    folders = [shutil.copytree(model, folder / kind) for kind in ("unscaled", "scaled")]
    for target, more in zip(folders, ({}, scales), strict=True):
        save_file(tensors | more, target / "model.safetensors")
    return folders
