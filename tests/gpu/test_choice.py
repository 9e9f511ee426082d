"""Which attention back end is chosen, and what the operator is told."""

import logging
import sys

import pytest

from baton.runtime.startup import StartupError
from tests.gpu.models import on_device
from tests.gpu.stand_ins import flashinfer


def chosen(folder, caplog, **settings):
    """The kernels, and the warning that is both logged and reported."""
    caplog.clear()
    with caplog.at_level(logging.INFO):
        engine = on_device(folder, "auto", enforce_eager=True, max_model_len=64, **settings)
    assert tuple(record.message for record in caplog.records if record.levelno == logging.WARNING) == engine.warnings
    return engine.kernels.removeprefix("cpu-"), *engine.warnings


def break_prefill(monkeypatch, *kernels):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    plan = wrapper.plan

    def failing(self, *arguments, **named):
        if self.backend in kernels:
            raise RuntimeError("Could not find nvcc\nand more")
        plan(self, *arguments, **named)

    monkeypatch.setattr(wrapper, "plan", failing)


def test_hopper_prefills_with_fa3_unless_kv_is_fp8(models, caplog, monkeypatch):
    def prefill_kernel(**settings):
        assert chosen(models["qwen3"], caplog, **settings) == ("flashinfer",)
        return next(line for line in caplog.messages if "attention runs on FlashInfer" in line).split()[5]

    assert (prefill_kernel(), prefill_kernel(kv_cache_dtype="fp8")) == ("FA3", "FA2")
    monkeypatch.setattr("baton.engine.kernels.gpu.attention_selector.compute_capability", lambda _: (8, 0))
    assert prefill_kernel() == "FA2"


def test_each_fall_to_slower_attention_is_a_warning_with_its_cure(models, tiny_model, caplog, monkeypatch):
    def warning(folder=models["qwen3"], **settings):
        kernels, text = chosen(folder, caplog, **settings)
        assert kernels == ("flashinfer" if text.startswith("prefill runs on FA2") else "triton")
        return text

    assert "64, 128 and 256, not 16; no setting changes that" in warning(tiny_model, dtype="float16")
    assert warning(dtype="float32").endswith("no float32; use --dtype bfloat16")
    assert warning(kv_cache_dtype="float32").endswith("leave out --kv-cache-dtype")
    assert warning(model_impl="transformers").endswith("leave out --model-impl")
    break_prefill(monkeypatch, "fa3")
    assert "FA3 failed (Could not find nvcc); it needs nvcc 12.3" in warning()
    assert "and more" in caplog.text
    break_prefill(monkeypatch, "fa2")
    assert "FlashInfer failed (Could not find nvcc); install Baton with its `cuda` extra, and" in warning()
    with pytest.raises(StartupError, match=r"Could not find nvcc.*leave out --attention-backend"):
        on_device(models["qwen3"], "flashinfer")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert "FlashInfer is not installed; install" in warning()
