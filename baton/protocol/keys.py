"""The keys that authenticate a cluster's sockets. They derive from the cluster secret, and are never sent or saved."""

import hmac
from dataclasses import dataclass
from hashlib import pbkdf2_hmac

import zmq
from zmq.utils import z85

_ROUNDS = 100_000  # people may choose weak secrets, so each attempt at one should be slow


@dataclass(frozen=True, repr=False)
class ClusterKeys:
    """The CURVE secret keys that all listeners and all connections of a cluster share."""

    server_secret: bytes
    client_secret: bytes

    @classmethod
    def derive(cls, secret: str | None) -> "ClusterKeys | None":
        if secret is None:
            return None
        # The secret is stripped, because one that was read from a file often ends with a newline.
        material = pbkdf2_hmac("sha512", secret.strip().encode(errors="surrogateescape"), b"baton curve 1", _ROUNDS)
        return cls(z85.encode(material[:32]), z85.encode(material[32:]))

    @property
    def kv_key(self) -> bytes:
        """The key that authenticates the handshakes of KV connections. It reveals nothing about the CURVE keys."""
        return hmac.digest(self.server_secret + self.client_secret, b"baton kv 1", "sha256")

    def secure_server(self, raw: zmq.Socket[bytes]) -> None:
        raw.set(zmq.CURVE_SERVER, 1)
        raw.set(zmq.CURVE_SECRETKEY, self.server_secret)

    def secure_client(self, raw: zmq.Socket[bytes]) -> None:
        raw.set(zmq.CURVE_SERVERKEY, zmq.curve_public(self.server_secret))
        raw.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.client_secret))
        raw.set(zmq.CURVE_SECRETKEY, self.client_secret)

    def verdict(self, request: list[bytes]) -> list[bytes]:
        """Returns the reply to a ZAP request (ZeroMQ RFC 27), whose last frame is the client's public key."""
        known = request[5:] == [b"CURVE", z85.decode(zmq.curve_public(self.client_secret))]
        return [b"1.0", request[1], b"200" if known else b"400", b"", b"", b""]
