"""Scales Deployments through their scale subresource, which is all that the planner may touch."""

import os
import ssl
from functools import partial
from pathlib import Path

import httpx

from baton.planner.pools import PoolError
from baton.planner.settings import ActionSettings
from baton.protocol.workers import RoleName
from baton.runtime.certificates import RotatingCredentials
from baton.runtime.startup import StartupError, first_line


class Deployments:
    def __init__(self, settings: ActionSettings) -> None:
        self._settings = settings
        self._folder = Path(settings.kubernetes_credentials).expanduser()
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        if not (url := settings.kubernetes_url or (host and f"https://{f'[{host}]' if ':' in host else host}:{port}")):
            raise StartupError("--kubernetes works in a pod; elsewhere give --kubernetes-url and its credentials")
        authority = self._folder / "ca.crt"
        self._trust = RotatingCredentials([authority], partial(ssl.create_default_context, cafile=authority))
        try:
            namespace = (self._folder / "namespace").read_text().strip()
            self._trust.current()
        except OSError as error:
            raise StartupError(f"cannot use --kubernetes-credentials {self._folder} ({first_line(error)})") from None
        self._url = f"{url.rstrip('/')}/apis/apps/v1/namespaces/{namespace}/deployments"

    async def size(self, pool: RoleName) -> int | None:
        return await self._call("GET", pool) if pool in self._settings.kubernetes else None

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        if pool in self._settings.kubernetes:
            await self._call("PATCH", pool, {"spec": {"replicas": size}})

    async def _call(self, method: str, pool: RoleName, body: object = None) -> int:
        name = self._settings.deployment(pool)
        try:
            token = (self._folder / "token").read_text().strip()  # read each time, since the kubelet rotates it
            headers = {"authorization": f"Bearer {token}", "content-type": "application/merge-patch+json"}
            async with httpx.AsyncClient(verify=self._trust.current(), trust_env=False, timeout=10) as http:
                reply = await http.request(method, f"{self._url}/{name}/scale", json=body, headers=headers)
            if not reply.is_success:
                raise PoolError(f"Kubernetes refused to {method} the scale of {name}: {reply.json()['message']}")
            return int(reply.json()["spec"].get("replicas", 0))
        except (OSError, ValueError, KeyError, httpx.HTTPError, httpx.InvalidURL) as error:
            raise PoolError(f"cannot {method} the scale of {name} ({first_line(error)})") from None
