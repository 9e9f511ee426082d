"""The handshake and the cipher of one KV connection. This module does no I/O.

The sender's greeting and the receiver's welcome each hold a new X25519 key, whether KV is to be encrypted, and an HMAC
under the cluster's key. The welcome's HMAC covers the greeting too. The connection's keys come from all of that, so a
recorded connection cannot be replayed, and stays unreadable if the cluster secret leaks later.

Each message then has an AES-256-GCM key of its own, which comes from its direction and its number. Numbers are never
sent, so a message that was dropped, repeated, reordered or reflected fails like one that was changed. No nonce is used
twice with a key, and no key comes near GCM's limit, however long a connection lasts.
"""

import hmac
from dataclasses import dataclass
from itertools import count

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES, _TAG_BYTES = 32, 16
_HEADER_NONCE, _PAYLOAD_NONCE = (0).to_bytes(12), (1).to_bytes(12)


class NotAuthentic(Exception):
    """A frame was tampered with, is out of order, or was made without the cluster secret."""


class MessageCipher:
    """Encrypts or decrypts one message: a header, and at most one payload."""

    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def encrypt_header(self, header: bytes) -> bytes:
        return self._aes.encrypt(_HEADER_NONCE, header, None)

    def decrypt_header(self, frame: memoryview) -> memoryview:
        return self._decrypt(_HEADER_NONCE, frame)

    def encrypt_payload(self, payload: memoryview) -> memoryview:
        """Encrypts without blocking other threads. `AESGCM.encrypt` would hold the GIL while it zeroes its result."""
        frame = np.empty(payload.nbytes + _TAG_BYTES, np.uint8).data
        self._aes.encrypt_into(_PAYLOAD_NONCE, payload, None, frame)
        return frame

    def decrypt_payload(self, frame: memoryview) -> memoryview:
        return self._decrypt(_PAYLOAD_NONCE, frame)

    def _decrypt(self, nonce: bytes, frame: memoryview) -> memoryview:
        if len(frame) < _TAG_BYTES:
            raise NotAuthentic("a frame has no tag")
        plain = np.empty(len(frame) - _TAG_BYTES, np.uint8).data
        try:
            self._aes.decrypt_into(nonce, frame, None, plain)
        except InvalidTag:
            raise NotAuthentic("a frame was changed, or is out of its place") from None
        return plain


class CipherStream:
    """The ciphers of the messages in one direction, in order."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._numbers = count()

    def next(self) -> MessageCipher:
        return MessageCipher(hmac.digest(self._key, next(self._numbers).to_bytes(8), "sha256"))


@dataclass(frozen=True)
class Ciphers:
    """The result of a handshake, for one side. Headers are always encrypted, since they hold the tickets' secrets."""

    outgoing: CipherStream
    incoming: CipherStream
    encrypts_payloads: bool


class Handshake:
    """One side of one handshake. Payloads are encrypted if either side wants that."""

    def __init__(self, cluster_key: bytes, wants_encryption: bool) -> None:
        self._cluster_key = cluster_key
        self._private_key = X25519PrivateKey.generate()
        self._offer = self._private_key.public_key().public_bytes_raw() + bytes([wants_encryption])

    def greet(self) -> bytes:
        """On the sender, returns the greeting, which is the connection's first frame."""
        return self._sign(b"greeting", self._offer)

    def welcome(self, greeting: bytes) -> tuple[bytes, Ciphers]:
        """On the receiver, checks the greeting, and returns the welcome frame and the receiver's ciphers."""
        theirs = self._verify(b"greeting", greeting)
        to_receiver, to_sender, encrypts = self._agree(theirs, theirs + self._offer)
        return self._sign(b"welcome" + theirs, self._offer), Ciphers(to_sender, to_receiver, encrypts)

    def finish(self, welcome: bytes) -> Ciphers:
        """On the sender, checks the welcome, and returns the sender's ciphers."""
        theirs = self._verify(b"welcome" + self._offer, welcome)
        return Ciphers(*self._agree(theirs, self._offer + theirs))

    def _sign(self, context: bytes, offer: bytes) -> bytes:
        return offer + hmac.digest(self._cluster_key, context + offer, "sha256")

    def _verify(self, context: bytes, frame: bytes) -> bytes:
        offer = frame[: len(self._offer)]
        if not hmac.compare_digest(frame, self._sign(context, offer)):
            raise NotAuthentic("a handshake failed; do both sides have the same secret?")
        return offer

    def _agree(self, theirs: bytes, transcript: bytes) -> tuple[CipherStream, CipherStream, bool]:
        shared = self._private_key.exchange(X25519PublicKey.from_public_bytes(theirs[:_KEY_BYTES]))
        keys = HKDF(SHA256(), 2 * _KEY_BYTES, salt=self._cluster_key, info=transcript).derive(shared)
        return CipherStream(keys[:_KEY_BYTES]), CipherStream(keys[_KEY_BYTES:]), bool(theirs[-1] or self._offer[-1])
