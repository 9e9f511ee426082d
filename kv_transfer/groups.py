"""Makes `torch.distributed` groups: NCCL for GPUs, Gloo for CPUs. None is the process's default group."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

_ENVIRONMENT = {
    # By default torch ends the process when a peer stops answering. Baton has deadlines of its own.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "60",
}


def identify(device: torch.device) -> str:
    """`cpu`, or a name that no other GPU anywhere has."""
    return f"cuda {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "cpu"


def new_group(
    store: Any, rank: int, size: int, device: torch.device, host: str, seconds: float, abortable: bool = False
) -> Any:
    """Gloo listens on `host`. NCCL chooses for itself, by NCCL_SOCKET_IFNAME, and connects on first use."""
    if device.type == "cuda":
        os.environ |= _ENVIRONMENT
        nccl: Any = distributed.ProcessGroupNCCL
        # torch has few streams of each priority, and a pair that hangs must not share one with the steps.
        options = nccl.Options(is_high_priority_stream=abortable)
        options._timeout = timedelta(seconds=seconds)
        options.config.blocking = int(not abortable)
        return nccl(store, rank, size, options)
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname=host)], 1
    options._timeout = timedelta(seconds=seconds)
    return gloo(store, rank, size, options)


def host_store(host: str, seconds: float) -> tuple[Any, int]:
    """A meeting place and its port. Left to itself, it would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, timeout = listener.getsockname()[1], timedelta(seconds=seconds)
    store = distributed.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, port
