"""Loads the compiled kernels, and mirrors the structs of native/ops.h and native/threads.h."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from functools import cache
from importlib.util import find_spec
from typing import Any

STORE, ADD, GATED, ACTIVATED = range(4)
SUM, SCALE, SIGMOID_GATE, GELU_GATE, SOFT_CAP = range(5)


class Instructions(IntEnum):
    """Which instructions multiply. native/ops.h describes them."""

    FLOATS = 0
    PLAIN = 1
    WIDENING = 2
    DOT = 3


class Feature(IntFlag):
    AVX2 = 1
    AVX512 = 2
    AVX_VNNI = 4
    AVX512_VNNI = 8
    AVX512_BF16 = 16
    ARM_DOT = 32
    AMD = 64


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Core(Structure):
    _fields_ = _fields(c_int32, "index cpu owned")


class Step(Structure):
    _fields_ = (
        _fields(c_int32, "num_tokens num_outputs num_sequences")
        + _fields(c_void_p, "token_ids positions output_rows row_starts page_starts pages")
        + _fields(c_int32, "num_segments")
        + _fields(c_void_p, "segments")
        + _fields(c_int32, "pages_per_group")
        + _fields(c_void_p, "state_reads state_writes rope_positions last_visible")
    )


class Quantization(Structure):
    _fields_ = _fields(c_void_p, "scales zeros order") + _fields(c_int32, "element scale_dtype group depth")


class Activation(Structure):
    _fields_ = _fields(c_int32, "kind") + _fields(c_float, "alpha limit")


class Matrix(Structure):
    _fields_ = (
        _fields(c_void_p, "panels bias")
        + _fields(c_int32, "dtype depth columns instructions")
        + _fields(c_void_p, "scales")
        + _fields(Quantization, "quantization")
        + _fields(Activation, "activation")
    )


class LoRAUpdate(Structure):
    _fields_ = _fields(Matrix, "down up") + _fields(c_int32, "first_column")


class LoRASegment(Structure):
    _fields_ = _fields(c_int32, "first_row count") + _fields(c_void_p, "site_starts updates")


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "cache rotations query_norm key_norm")
        + _fields(c_int32, "dtype heads kv_heads head_size window")
        + _fields(c_float, "eps scale soft_cap")
        + _fields(c_void_p, "sinks")
        + _fields(c_float, "key_scale value_scale")
        + _fields(c_int32, "instructions cache_group chunk unrotated normalizes_values shares_kv sees_whole_images")
    )


class LatentInputs(Structure):
    _fields_ = _fields(c_void_p, "queries query_ropes latents key_ropes") + _fields(c_int32, "latent_size")


class Router(Structure):
    _fields_ = (
        _fields(Matrix, "matrix")
        + _fields(c_void_p, "choice_bias expert_scales")
        + _fields(c_int32, "top_k is_sigmoid renormalizes num_groups top_groups")
        + _fields(c_float, "scale")
    )


class Experts(Structure):
    _fields_ = _fields(POINTER(Matrix), "up down") + _fields(c_int32, "first count finish")


class GatedDelta(Structure):
    _fields_ = (
        _fields(c_void_p, "states taps decay_rates step_biases norm")
        + _fields(c_int64, "slot_size")
        + _fields(c_int32, "head_state_size key_heads value_heads key_size value_size")
        + _fields(c_float, "eps")
    )


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "baton_threads_new": (c_void_p, [POINTER(Core), c_int, c_void_p, c_int]),
    "baton_threads_free": (None, [c_void_p]),
    "baton_borrowed_tasks": (c_uint64, [c_void_p]),
    "baton_program_new": (c_void_p, []),
    "baton_program_free": (None, [c_void_p]),
    "baton_add_embed": (None, [c_void_p, POINTER(Matrix), c_void_p]),
    "baton_add_norm": (None, [c_void_p, c_int, c_void_p, c_void_p, c_float, c_int, c_void_p]),
    "baton_add_layer_norm": (None, [c_void_p, c_void_p, c_void_p, c_void_p, c_float, c_int, c_void_p]),
    "baton_add_linear": (None, [c_void_p, c_int, c_void_p, POINTER(Matrix), c_int, c_int, c_void_p]),
    "baton_add_attention": (None, [c_void_p, POINTER(Attention), c_void_p, c_void_p]),
    "baton_add_latent_attention": (None, [c_void_p, POINTER(Attention), POINTER(LatentInputs), c_void_p]),
    "baton_add_gated_delta": (None, [c_void_p, POINTER(GatedDelta), c_void_p, c_void_p, c_void_p]),
    "baton_add_head_linear": (None, [c_void_p, c_void_p, POINTER(Matrix), c_int, c_void_p]),
    "baton_add_route": (None, [c_void_p, c_void_p, POINTER(Router), c_void_p, c_void_p]),
    "baton_add_fused_moe": (None, [c_void_p, c_void_p, c_int, c_void_p, c_void_p, POINTER(Experts), c_void_p]),
    "baton_add_pointwise": (None, [c_void_p, c_int, c_int, c_void_p, c_int, c_void_p, c_int, c_float, c_void_p]),
    "baton_add_columns": (None, [c_void_p, c_void_p, c_int, c_int, c_void_p]),
    "baton_add_outputs": (None, [c_void_p, c_void_p, c_int, c_void_p]),
    "baton_run": (None, [c_void_p, c_void_p, POINTER(Step)]),
    "baton_begin": (c_void_p, [c_void_p, POINTER(Step)]),
    "baton_end": (None, [c_void_p]),
    "baton_embed": (None, [c_void_p, POINTER(Matrix), c_void_p]),
    "baton_norm": (None, [c_void_p, c_int, c_void_p, c_void_p, c_float, c_int, c_void_p]),
    "baton_linear": (None, [c_void_p, c_int, c_int, c_void_p, POINTER(Matrix), c_void_p]),
    "baton_attend": (None, [c_void_p, POINTER(Attention), c_void_p, c_void_p]),
    "baton_attend_latent": (None, [c_void_p, POINTER(Attention), POINTER(LatentInputs), c_void_p]),
    "baton_head_linear": (None, [c_void_p, c_int, c_void_p, POINTER(Matrix), c_int, c_void_p]),
    "baton_fused_moe": (None, [c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p, POINTER(Experts), c_void_p]),
    "baton_sample": (None, [c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p]),
}


def _path(build: str) -> str | None:
    spec = find_spec(f"baton.engine.kernels._native_{build}")
    return spec.origin if spec else None


def usable_builds() -> list[str]:
    """Lists the builds that were compiled and that this processor can run, slowest first."""
    if _path("base") is None:
        return []
    needs = {"base": Feature(0), "avx2": Feature.AVX2, "avx512": Feature.AVX512}
    return [build for build, needed in needs.items() if needed in features() and _path(build)]


def features() -> Feature:
    return Feature(load("base").baton_features())


@cache
def load(build: str) -> ctypes.CDLL:
    """Loads one build of the kernels. Calls through ctypes release the GIL."""
    library = ctypes.CDLL(_path(build))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
