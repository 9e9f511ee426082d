"""The keys of a cluster. Whoever knows the secret can work them out, so none is ever sent or stored."""

import hmac
from dataclasses import dataclass
from hashlib import pbkdf2_hmac

import zmq
from zmq.utils import z85

_ROUNDS = 100_000  # people choose secrets, so make each guess cost something


@dataclass(frozen=True, repr=False)
class ClusterKeys:
    server_secret: bytes
    client_secret: bytes

    @classmethod
    def derive(cls, secret: str | None) -> "ClusterKeys | None":
        if secret is None:
            return None
        # Stripped, because a secret read from a file often brings its newline along.
        material = pbkdf2_hmac("sha512", secret.strip().encode(errors="surrogateescape"), b"baton curve 1", _ROUNDS)
        return cls(z85.encode(material[:32]), z85.encode(material[32:]))

    @property
    def kv_key(self) -> bytes:
        """Authenticates the handshakes of KV connections. It tells nothing about the CURVE keys."""
        return hmac.digest(self.server_secret + self.client_secret, b"baton kv 1", "sha256")

    def secure_server(self, raw: zmq.Socket[bytes]) -> None:
        raw.set(zmq.CURVE_SERVER, 1)
        raw.set(zmq.CURVE_SECRETKEY, self.server_secret)

    def secure_client(self, raw: zmq.Socket[bytes]) -> None:
        raw.set(zmq.CURVE_SERVERKEY, zmq.curve_public(self.server_secret))
        raw.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.client_secret))
        raw.set(zmq.CURVE_SECRETKEY, self.client_secret)

    def verdict(self, request: list[bytes]) -> list[bytes]:
        """The reply to a ZAP request (ZeroMQ RFC 27), whose last frame is the client's public key."""
        known = request[5:] == [b"CURVE", z85.decode(zmq.curve_public(self.client_secret))]
        return [b"1.0", request[1], b"200" if known else b"400", b"", b"", b""]
