"""The TLS context of a router that serves HTTPS. It follows the certificate files when they are replaced."""

import ssl
from functools import partial
from typing import Any

from baton.router.settings import HttpSettings
from baton.runtime.certificates import RotatingCredentials
from baton.runtime.startup import StartupError, first_line


class _RotatingContext(ssl.SSLContext):
    """An event loop keeps one context for as long as it listens, so this one hands each connection to the current one.

    Loading new files into a single context would not do, because a context cannot stop trusting an authority.
    """

    contexts: RotatingCredentials[ssl.SSLContext]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.contexts.current().wrap_bio(*arguments, **options)


def server_context(http: HttpSettings) -> ssl.SSLContext | None:
    """Returns None if the router serves plain HTTP."""
    if not http.ssl_certfile:
        return None
    files = http.ssl_certfile, http.ssl_keyfile, http.ssl_ca_certs
    context = _RotatingContext(ssl.PROTOCOL_TLS_SERVER)
    context.contexts = RotatingCredentials(files, partial(_load, *files))
    context.contexts.current()  # files that cannot be used end the process at its start
    return context


def _load(certificate: str, key: str | None, client_authorities: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With a password, an encrypted key fails instead of asking a terminal that is not there.
        context.load_cert_chain(certificate, key, password="")
        if client_authorities:
            context.load_verify_locations(client_authorities)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(
            f"cannot use the --ssl-* files ({first_line(error)}); give readable, unencrypted PEM"
        ) from None
    return context
