"""CUDA's graphs and streams, behind `baton/engine/platform/device.py`.

A launch is a torch operation, a Triton kernel or a call of the FlashInfer stand-in. While a graph or a stream is
current, a launch does not run: it is kept, with the tensors that it was given, and its result holds NaN until it does.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_SYNCHRONIZING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def launch(function, *arguments, **named):
    if isinstance(mode := _get_current_dispatch_mode(), _Deferring):
        mode.keep(function, arguments, named)
    else:
        function(*arguments, **named)


def defer_triton(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **named: launch(run, *arguments, **named))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _compute_into(results, operation, arguments, named):
    for result, value in zip(_tensors(results), _tensors(operation(*arguments, **named)), strict=True):
        result.copy_(value)


class _Deferring(TorchDispatchMode):
    def keep(self, function, arguments, named):
        raise NotImplementedError

    def made(self, tensor):
        """Hears of each tensor that a launch makes."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        named = named or {}
        is_plain_index = operation is torch.ops.aten.index.Tensor and all(
            each.dtype != torch.bool for each in _tensors(arguments[1])
        )
        assert is_plain_index or not set(operation.tags) & set(_SYNCHRONIZING), f"{operation} waits for the device"
        if operation._schema.is_mutable:
            self.keep(operation, arguments, named)
            return named.get("out", arguments[0])
        results = operation(*arguments, **named)  # only for their shapes
        if {_address(each) for each in _tensors(results)} & {_address(each) for each in _tensors((arguments, named))}:
            return results  # a view
        for result in _tensors(results):
            self.made(result.fill_(torch.nan if result.is_floating_point() else 0))
        if "empty" not in operation.name():
            self.keep(_compute_into, (results, operation, arguments, named), {})
        return results


class _Address:
    """What a graph knows of a tensor from outside it. It does not keep that alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self._storage()
        assert storage is not None, "a graph uses a buffer that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph(_Deferring):
    def __init__(self):
        super().__init__()
        self.launches, self._own = [], {}

    def made(self, tensor):
        self._own[_address(tensor)] = tensor

    def keep(self, function, arguments, named):
        def kept(tensor):
            return tensor if _address(tensor) in self._own or not tensor.numel() else _Address(tensor)

        self.launches.append((function, tree_map_only(torch.Tensor, kept, (arguments, named))))

    def replay(self):
        for function, kept in self.launches:
            arguments, named = tree_map(lambda each: each.tensor() if isinstance(each, _Address) else each, kept)
            function(*arguments, **named)


class GraphPool:
    """A graph's Python runs once. So it cannot see a new plan, a new buffer or a copy from the host."""

    def __init__(self, device):
        pass

    def capture(self, function):
        with Graph() as graph:
            function()
        return lambda: launch(graph.replay)


def _refuse_in_a_graph(what):
    assert not isinstance(_get_current_dispatch_mode(), Graph), f"a graph cannot {what}"


def pinned(array, device):
    _refuse_in_a_graph("read memory of the host that does not outlive it")
    return torch.from_numpy(array.copy())


class Stream:
    """Its launches run in order, and as late as they can: when they are waited for, or when its queue is full."""

    def __init__(self, depth=1024):
        self.launched = self.finished = 0
        self.is_moving, self.is_full = threading.Event(), threading.Event()
        self.is_moving.set()
        self._depth, self._queue, self._lock = depth, deque(), threading.Lock()

    def add(self, *entry):
        self._queue.append(entry)
        self.launched += 1
        if len(self._queue) > self._depth:
            self.is_full.set()
            self.wait(self.launched - self._depth)

    def wait(self, count):
        with self._lock, _disable_current_modes():
            while self.finished < count:
                self.is_moving.wait()
                function, arguments, named = self._queue.popleft()
                function(*arguments, **named)
                self.finished += 1


class _OnStream(_Deferring):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def keep(self, function, arguments, named):
        self.stream.add(function, arguments, named)


class LazyDevice:
    """Its methods replace the functions of `baton/engine/platform/device.py`."""

    def __init__(self, depth=1024):
        self.steps = Stream(depth)

    def current(self, device):
        return _OnStream(self.steps)

    def marker(self, device):
        stream = mode.stream if isinstance(mode := _get_current_dispatch_mode(), _OnStream) else self.steps
        count = stream.launched
        return lambda: stream.wait(count)

    def upload(self, array, device):
        return pinned(array, device).clone()

    def download(self, tensor):
        host, wait = tensor.clone(), self.marker(tensor.device)
        return lambda: (wait(), host)[1]


class SideStream:
    def __init__(self, device):
        self._stream = Stream()

    @contextmanager
    def running(self):
        with _OnStream(self._stream):
            yield
        self._stream.wait(self._stream.launched)
