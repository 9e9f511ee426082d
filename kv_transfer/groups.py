"""Creates `torch.distributed` process groups, with NCCL for GPUs and Gloo for CPUs.

Each group stands alone, and the process's default group is never initialized.
"""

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
    """Returns `cpu`, or a name for the GPU that is unique across hosts."""
    return f"cuda {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else "cpu"


def new_group(
    store: Any, rank: int, size: int, device: torch.device, host: str, seconds: float, abortable: bool = False
) -> Any:
    """Creates a process group whose operations time out after `seconds`.

    Gloo listens on `host`. NCCL chooses its interface by NCCL_SOCKET_IFNAME, and connects on first use.
    """
    if device.type == "cuda":
        os.environ |= _ENVIRONMENT
        nccl: Any = distributed.ProcessGroupNCCL
        # torch has few CUDA streams of each priority, and a KV transfer that hangs must not share one with the model.
        options = nccl.Options(is_high_priority_stream=abortable)
        options._timeout = timedelta(seconds=seconds)
        options.config.blocking = int(not abortable)
        return nccl(store, rank, size, options)
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._threads = 1
    options._timeout = timedelta(seconds=seconds)
    return gloo(store, rank, size, options)


def host_store(host: str, seconds: float) -> tuple[Any, int]:
    """Starts a rendezvous store on `host`, and returns it with its port.

    It is given a socket that is already bound, because a `TCPStore` would otherwise listen on every interface.
    """
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    timeout = timedelta(seconds=seconds)
    store = distributed.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, port
