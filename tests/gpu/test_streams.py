"""The engine on streams that do their work as late as they may. Whatever it forgets to wait for, it finds undone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partialmethod
from unittest import mock

from baton.engine.kv_cache.tensors import KVCache
from tests.gpu.models import on_device
from tests.gpu.stand_ins import cuda
from tests.gpu.test_graphs import awkward_jobs
from tests.support.engines import generate, job, random_tokens


def _as_a_launch(cache, method, *arguments):
    cuda.launch(method, cache, *arguments)


@contextmanager
def lazy_streams(depth=1024, **changes):
    from baton.benchmarks.figures.null_device import replacing_in_engine

    device = cuda.LazyDevice(depth)
    functions = {name: getattr(device, name) for name in ("current", "marker", "upload", "download")}
    with (
        replacing_in_engine(**functions | {"SideStream": cuda.SideStream} | changes),
        mock.patch("baton.engine.builder.current", nullcontext),  # loading also computes on the host
        mock.patch.object(KVCache, "scatter", partialmethod(_as_a_launch, KVCache.scatter)),  # a CPU's is NumPy's
    ):
        yield device.steps


def test_steps_and_copies_wait_for_all_that_they_need(models):
    def run():
        engine = on_device(models["qwen2"], "flashinfer", kv_cache_tokens=64)
        answers = generate(engine, awkward_jobs()[:3], 15)
        engine.cache.write([2, 3], engine.cache.read([1, 0], on_device=False))
        return answers, bytes(engine.cache.read([2, 3], on_device=False))

    expected = run()
    with lazy_streams() as steps:
        assert run() == expected
    assert steps.finished > 200


def test_the_stand_in_shows_a_result_that_is_read_too_early(models):
    def run():
        return generate(on_device(models["qwen3"], "flashinfer", enforce_eager=True), [job([5, 6], 1)])

    expected = run()
    with lazy_streams(download=lambda tensor: lambda: tensor.nan_to_num()):
        assert run() != expected


def test_kv_is_copied_while_a_step_waits_for_room_in_the_queue_of_launches(models):
    with lazy_streams(depth=8) as steps, ThreadPoolExecutor(2) as threads:
        engine = on_device(models["qwen3"], "flashinfer", enforce_eager=True)
        generate(engine, [job(random_tokens(16, 0), 1)])
        expected = bytes(engine.cache.read([0], on_device=False))
        steps.is_moving.clear()
        steps.is_full.clear()
        try:
            step = threads.submit(generate, engine, [job([5, 6], 1)])
            assert steps.is_full.wait(60)
            assert bytes(threads.submit(engine.cache.read, [0], False).result(60)) == expected
            assert not step.done()
        finally:
            steps.is_moving.set()
        assert len(step.result()[0]) == 1
