"""A real etcd, of one member or several."""

import signal
import subprocess
from contextlib import suppress

import grpc
from aetcd import rpc

from tests.support.processes import free_ports, wait_for
from tests.support.programs import program


class Member:
    def __init__(self, folder, flags, url):
        self.url = url
        self._log = folder.with_suffix(".log")
        self._command = [program("etcd"), "--data-dir", folder, *flags]
        self._process = None

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()


class Etcd:
    """An etcd cluster that runs once `start` is called. With `certificates`, it uses mutual TLS."""

    def __init__(self, folder, size=1, certificates=None, host="127.0.0.1"):
        ports = free_ports(2 * size)
        peers = [f"http://127.0.0.1:{port}" for port in ports[size:]]
        self.certificates = certificates
        self.members = []
        for index, port in enumerate(ports[:size]):
            url = f"{'https' if certificates else 'http'}://{host}:{port}"
            flags = {
                "name": f"m{index}",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peers[index],
                "initial-advertise-peer-urls": peers[index],
                "initial-cluster": ",".join(f"m{n}={peer}" for n, peer in enumerate(peers)),
                "heartbeat-interval": 50,
                "election-timeout": 500,
                "bcrypt-cost": 4,
            }
            if certificates:
                certificate, key = certificates.issue("etcd")
                flags |= {"cert-file": certificate, "key-file": key, "trusted-ca-file": certificates.authority}
                flags["client-cert-auth"] = "true"
            self.members.append(Member(folder / f"etcd-{index}", [f"--{k}={v}" for k, v in flags.items()], url))
        self.url = ",".join(member.url for member in self.members)

    def start(self):
        for member in self.members:
            member.start()
        wait_for(self._answers, "etcd to start")
        return self

    def _answers(self):
        with suppress(grpc.RpcError):
            return self.call(rpc.MaintenanceStub, "Status", rpc.StatusRequest()).leader

    def call(self, stub, method, request):
        target, options = self.members[-1].url.partition("//")[2], [("grpc.use_local_subchannel_pool", 1)]
        if self.certificates:
            certificate, key = self.certificates.issue("test")
            files = (path.read_bytes() for path in (self.certificates.authority, key, certificate))
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*files), options)
        else:
            channel = grpc.insecure_channel(target, [*options, ("grpc.enable_http_proxy", 0)])
        with channel:
            return getattr(stub(channel), method)(request, timeout=10)

    def entries(self, prefix="/baton"):
        """Returns the entry of each registered worker, by its id."""
        reply = self.call(rpc.KVStub, "Range", rpc.RangeRequest(**_range(prefix)))
        return {
            entry.key.decode().rpartition("/")[2]: entry.value for entry in reply.kvs if b"/routers/" not in entry.key
        }

    def put(self, key, value):
        return self.call(rpc.KVStub, "Put", rpc.PutRequest(key=key.encode(), value=value)).header.revision

    def compact(self):
        self.call(rpc.KVStub, "Compact", rpc.CompactionRequest(revision=self.put("/tick", b""), physical=True))

    def require_login(self, user, password, prefix):
        """Turns authentication on, and adds a user who may read and write only the keys under `prefix`."""
        for name in ("root", user):
            self.call(rpc.AuthStub, "UserAdd", rpc.AuthUserAddRequest(name=name, password=password))
            self.call(rpc.AuthStub, "RoleAdd", rpc.AuthRoleAddRequest(name=name))
            self.call(rpc.AuthStub, "UserGrantRole", rpc.AuthUserGrantRoleRequest(user=name, role=name))
        grant = rpc.AuthRoleGrantPermissionRequest(name=user, perm={"permType": "READWRITE", **_range(prefix)})
        self.call(rpc.AuthStub, "RoleGrantPermission", grant)
        self.call(rpc.AuthStub, "AuthEnable", rpc.AuthEnableRequest())

    def kill(self):
        for member in self.members:
            member.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _range(prefix):
    return {"key": f"{prefix}/".encode(), "range_end": f"{prefix}0".encode()}
