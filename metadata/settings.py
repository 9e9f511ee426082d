"""The settings of the state directory and of etcd."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from baton.metadata import disk
from baton.runtime.startup import StartupError


def default_state_dir(name: str = "default") -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "baton" / name


@dataclass(frozen=True)
class MetadataSettings:
    """Where a cluster keeps its registry: in etcd if endpoints are given, or else in the state directory."""

    state_dir: Annotated[
        str | None,
        "Folder that the processes on one machine share; by default ~/.local/state/baton/default",
    ] = None
    etcd: Annotated[tuple[str, ...], "etcd endpoints; without any, membership is kept in the state directory"] = ()
    etcd_prefix: Annotated[str, "Prefix of this cluster's etcd keys; each cluster on one etcd needs its own"] = "/baton"
    etcd_user: Annotated[str | None, "etcd user name"] = None
    etcd_password: Annotated[str | None, "Password of --etcd-user"] = field(default=None, repr=False)
    etcd_ca_file: Annotated[str | None, "CA certificates for https endpoints of etcd; by default the public ones"] = (
        None
    )
    etcd_cert_file: Annotated[str | None, "Client certificate for etcd"] = None
    etcd_key_file: Annotated[str | None, "Private key of --etcd-cert-file"] = None
    etcd_lease: Annotated[int, "Seconds for which etcd keeps listing a silent worker", 2] = 10

    def __post_init__(self) -> None:
        if (self.etcd_user is None) != (self.etcd_password is None):
            raise StartupError("--etcd-user and --etcd-password go together; give both")
        if (self.etcd_cert_file is None) != (self.etcd_key_file is None):
            raise StartupError("--etcd-cert-file and --etcd-key-file go together; give both")
        if (self.etcd_ca_file or self.etcd_cert_file) and not all(secure for secure, _ in self.etcd_endpoints()):
            raise StartupError("etcd certificates are given, so every --etcd endpoint must start with https://")
        self.etcd_endpoints()

    def etcd_endpoints(self) -> list[tuple[bool, str]]:
        """Returns, for each endpoint, whether it uses TLS and its host:port."""
        endpoints = []
        for number, url in enumerate(self.etcd, 1):
            if not (match := re.fullmatch(r"(?:(https?)://)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", url.lower())):
                # The endpoint is not repeated, in case it holds a password.
                raise StartupError(
                    f"--etcd endpoint {number} is not like http://host:2379 (for a login, use --etcd-user)"
                )
            endpoints.append((match[1] == "https", match[2] + (match[3] or ":2379")))
        return endpoints

    @property
    def root(self) -> Path:
        """The path of the state directory, which may not exist yet."""
        return Path(self.state_dir).expanduser().absolute() if self.state_dir else default_state_dir()

    def folder(self, name: str = "") -> Path:
        """Returns the state directory or a folder in it, and makes it if need be. On a full disk it may be missing."""
        root = self.root
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / name).mkdir(exist_ok=True)
        except OSError as error:
            if disk.is_full(error):
                return root / name
            raise StartupError(f"cannot make {root / name} ({error.strerror}); choose another --state-dir") from None
        if not os.access(root / name, os.W_OK):
            raise StartupError(f"cannot write to {root / name}; choose another --state-dir")
        return root / name
