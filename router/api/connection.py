"""Lets a stream's chunks go straight to its socket.

Waking a request's task, and passing a message through each ASGI layer, costs more than all the rest of a token.
"""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SCOPE_KEY = "baton.connection"


class HttpConnection(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][SCOPE_KEY] = self

    @property
    def is_clear(self) -> bool:
        """Whether a reply is being streamed, and its client keeps up."""
        return bool(self.cycle.chunked_encoding) and not self.flow.write_paused and not self.transport.is_closing()

    def write_chunk(self, body: bytes) -> None:
        if body:  # an empty one would end the reply
            self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))
