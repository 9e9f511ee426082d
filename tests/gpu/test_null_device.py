"""Models on torch's `meta` device, where reading any value on the host is an error. So is mixing the two."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from msgspec import structs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.engine.builder import RankPlacement, build_engine
from baton.engine.checkpoint.weights import Weights
from baton.engine.platform.host import CoreShare
from baton.engine.settings import EngineSettings
from tests.gpu.models import SIZES
from tests.models.oracle import save_adapter, save_family
from tests.support.engines import add_adapter, generate, job, random_tokens
from tests.support.fp8 import save_fp8

COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default, torch.ops.aten.to.dtype_layout)


class Launches(TorchDispatchMode):
    """Counts what the device is given, and checks that all of it is on the device."""

    def __init__(self):
        super().__init__()
        self.counts, self.types = Counter(), set()

    def launched(self, name, arguments):
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.ndim]
        assert all(each.is_meta for each in tensors), f"{name} is given a tensor on the host"
        self.counts[name] += 1
        self.types |= {each.dtype for each in tensors}

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        is_on_device = any(getattr(each, "is_meta", False) for each in tree_leaves((arguments, named, result)))
        if is_on_device and not operation.is_view and "empty" not in operation.name():
            self.launched(operation.name(), result if operation in COPIES else (arguments, named))
        return result


@contextmanager
def on_null_device(folder, **settings):
    from baton.benchmarks.figures.null_device import DEVICE, null_device

    launches = Launches()
    settings = EngineSettings(**{"device": "cpu", "kernels": "gpu", "kv_cache_tokens": 8192} | settings)
    with (
        null_device(launched=launches.launched, token_ids=range(2, 300)),
        mock.patch("baton.engine.executor.executor.Executor.check_batch_isolation"),  # it compares logits
        # A parameter's `data` can move to a GPU, but not to this device.
        mock.patch(
            "baton.engine.models.transformers_backend.modules.ModuleReplacer._copy_remaining",
            lambda _, model: model.to(DEVICE),
        ),
    ):
        yield build_engine(folder, settings, RankPlacement(CoreShare.alone(1), DEVICE), Weights(folder)), launches


def count(engine, launches, jobs):
    launches.counts.clear()
    with launches:
        generate(engine, jobs)
    return +launches.counts


def demanding(number, length=2):
    options = {"top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.1, "frequency_penalty": 0.5}
    options |= {"logit_bias": {7: 2.0}, "min_tokens": 9, "stop_token_ids": (1,), "allowed_token_ids": (5, 6, 7)}
    return job(random_tokens(20, number), length, **options)


@pytest.mark.parametrize("case", ["flashinfer", "triton", "fp8", "gemma2"])
def test_nothing_is_left_on_the_host_and_no_step_waits_for_the_device(tmp_path, case):
    plain = folder = save_family(tmp_path / "model", case if case == "gemma2" else "qwen3", **SIZES)
    settings = {"attention_backend": "triton"} if case in ("triton", "gemma2") else {}
    if case == "fp8":
        folder, settings = save_fp8(tmp_path, plain, "blocks")[0], {"kv_cache_dtype": "fp8"}
    with on_null_device(folder, max_num_seqs=4, **settings) as (engine, launches):
        adapted = structs.replace(demanding(0), adapter=add_adapter(engine, save_adapter(tmp_path / "lora", plain)))
        seen = count(engine, launches, [adapted, demanding(1, 3), job([5], 3, hidden_states=True)])
    assert {"sample", "shrink", "expand", "rotate_and_store"} <= seen.keys()
    assert ("graph" in seen) == (case != "gemma2")
    assert torch.float64 not in launches.types
    assert not [name for name in seen if "sort" in name]


def test_the_check_notices_a_tensor_on_the_host_and_a_wait():
    with Launches(), pytest.raises(AssertionError, match="tensor on the host"):
        torch.ones(3, device="meta").index_select(0, torch.tensor([1]))
    with pytest.raises(RuntimeError, match="meta"):
        torch.ones(3, device="meta").sum().item()


def test_the_launches_of_a_step_do_not_grow_with_its_batch(models):
    with on_null_device(models["qwen3"], max_num_seqs=64, max_num_batched_tokens=2048) as (engine, launches):
        few, many = (count(engine, launches, [demanding(size + n, 3) for n in range(size)]) for size in (2, 64))
    assert few == many
    assert few["graph"] == 2
    assert [few[name] for name in ("penalize_repetition", "add_biases", "apply_bitmask", "sample")] == [3] * 4


def test_a_layer_of_prefill_takes_nine_launches(tmp_path):
    def launches_with(layers):
        folder = save_family(tmp_path / str(layers), "llama", **SIZES, num_hidden_layers=layers)
        with on_null_device(folder, enforce_eager=True) as (engine, launches):
            return count(engine, launches, [job(random_tokens(20, 0), 1)]).total()

    assert launches_with(3) - launches_with(2) == 9
