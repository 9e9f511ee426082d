"""A real API server with RBAC, and Helm. Nothing runs pods there."""

import json
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.etcd import Etcd
from tests.support.processes import free_ports, wait_for
from tests.support.programs import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/baton"
# Only their names are known here, so any content passes. test_add_ons.py checks the content.
CUSTOM_KINDS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "PodMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
]


def helm(*arguments, values=None, fails=False):
    command = [program("helm"), *map(str, arguments), *(["-f", "-"] if values else [])]
    result = subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True, timeout=120)
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result.stderr if fails else result.stdout


def objects(manifest):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(manifest) if each}


def api_server_program():
    return program("kube-apiserver")


class Kubernetes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        (port,) = free_ports(1)
        self.url, self.authority = f"https://127.0.0.1:{port}", folder / "apiserver.crt"

    def start(self):
        folder, key = self._folder, rsa.generate_private_key(65537, 2048)
        pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (folder / "accounts.key").write_bytes(key.private_bytes(*pem))
        (folder / "tokens").write_text("root,admin,1,system:masters\n")
        flags = {
            "etcd-servers": self.enter_context(Etcd(folder)).start().url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.url.rpartition(":")[2],
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "service-account-issuer": self.url,
            "service-cluster-ip-range": "10.78.0.0/24",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
        }
        log = self.enter_context((folder / "apiserver.log").open("w"))
        command = [api_server_program(), *(f"--{name}={value}" for name, value in flags.items())]
        process = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        self.callback(process.kill)

        def is_ready():
            assert process.poll() is None, (folder / "apiserver.log").read_text()[-3000:]
            with suppress(OSError, httpx.HTTPError):
                return self.call("GET", "/readyz").is_success

        wait_for(is_ready, "the API server", 120)
        config = {
            "clusters": [{"name": "k", "cluster": {"server": self.url, "certificate-authority": str(self.authority)}}],
            "users": [{"name": "k", "user": {"token": "root"}}],
            "contexts": [{"name": "k", "context": {"cluster": "k", "user": "k"}}],
            "current-context": "k",
        }
        (folder / "config").touch(0o600)
        (folder / "config").write_text(json.dumps(config))
        for kind in CUSTOM_KINDS:
            self._define(*kind)
        return self

    def _define(self, group, version, kind):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
        spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
        metadata = {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", metadata=metadata, spec=spec)
        wait_for(lambda: self.call("GET", f"/apis/{group}/{version}/{kind.lower()}s").is_success, kind)

    def call(self, method, path, token="root", **options):
        headers = {"authorization": f"Bearer {token}", **options.pop("headers", {})}
        trust = ssl.create_default_context(cafile=self.authority)
        return httpx.request(
            method, self.url + path, headers=headers, verify=trust, trust_env=False, timeout=30, **options
        )

    def create(self, path, **body):
        reply = self.call("POST", path, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def add_namespace(self, name, level):
        """It admits only the pods that meet this Pod Security level."""
        self.create(
            "/api/v1/namespaces", metadata={"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        )
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", metadata={"name": "default"})

    def helm(self, namespace, *arguments, **options):
        return helm("--kubeconfig", self._folder / "config", "--namespace", namespace, *arguments, **options)

    def install(self, namespace, values=None, *arguments):
        """Or upgrades. Gives the release's objects, with its test."""
        self.helm(namespace, "upgrade", "--install", "baton", CHART, *arguments, values=values)
        return objects(self.helm(namespace, "get", "manifest", "baton") + self.helm(namespace, "get", "hooks", "baton"))

    def replicas(self, namespace, name):
        return self.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}").json()["spec"]["replicas"]
