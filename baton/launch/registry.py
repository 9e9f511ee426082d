"""Opens the worker registry that the settings ask for: etcd, or else a folder in the state directory."""

import os

from baton.metadata.directory import DirectoryRegistry
from baton.metadata.registry import Registry
from baton.metadata.settings import MetadataSettings


def open_registry(settings: MetadataSettings) -> Registry:
    if not settings.etcd:
        return DirectoryRegistry(settings.folder("workers"))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Baton logs gRPC's failures itself
    from baton.metadata.etcd import EtcdRegistry  # gRPC costs time and memory that a laptop need not spend

    return EtcdRegistry(settings)
