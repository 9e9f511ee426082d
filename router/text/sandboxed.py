"""Runs in a sandbox the text work whose cost a client chooses: grammars, patterns, templates and long prompts."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Any, cast

import msgspec

from baton.protocol.grammars import COMPILE_SECONDS
from baton.protocol.workers import TextAssets
from baton.runtime.isolation.sandbox import ForkServer, SandboxPool
from baton.runtime.isolation.tenants import TENANT

SANDBOX_BYTES = 512 << 20
ALL_SANDBOXES_BYTES = 768 << 20
PATTERN_SECONDS = 5.0
TEMPLATE_SECONDS = 20.0
TOKENIZE_SECONDS = 120.0
_CACHED_GRAMMARS = 4096


class TextSandbox:
    """The router's client for one model's sandboxes. The other side is in `in_sandbox.py`.

    Each method blocks while a sandbox does the work, so it must be called through `on_tenant_thread`. Each raises
    `SandboxError` if the work fails, crashes or times out.
    """

    def __init__(self, assets: TextAssets) -> None:
        self.server = ForkServer(
            "baton.router.text.in_sandbox:TextSandboxHandler", assets, SANDBOX_BYTES, ALL_SANDBOXES_BYTES
        )
        self._pool = SandboxPool(self.server)
        # An LRU cache of one set for each tenant and grammar, which is empty until that grammar has compiled.
        self._verdicts = lru_cache(_CACHED_GRAMMARS)(lambda _tenant, _digest: set[bool]())

    def special_in_grammars(self, token_ids: list[int]) -> list[int]:
        """Returns the ids that llguidance treats as special, which are not always those that the tokenizer does."""
        return list(self._pool.call(COMPILE_SECONDS, "special_in_grammars", token_ids))

    def check_grammar(self, grammar: str) -> None:
        """Raises unless the grammar compiles. Successes are cached per tenant, since agents resend the same tools."""
        verdict = self._verdicts(TENANT.get(), sha256(grammar.encode()).digest())
        if not verdict:
            self._pool.call(COMPILE_SECONDS, "check_grammar", grammar)
            verdict.add(True)

    def gbnf_to_lark(self, grammar: str) -> str:
        return str(self._pool.call(COMPILE_SECONDS, "gbnf_to_lark", grammar))

    def size_of_pattern(self, pattern: str) -> int:
        """Returns the bytes that a pattern takes once it is compiled, which unrolls its counted repeats."""
        return int(self._pool.call(PATTERN_SECONDS, "size_of_pattern", pattern))

    def renderer(self, source: str) -> Callable[[list[dict[str, Any]], dict[str, Any]], str]:
        """Returns a function that renders messages and arguments with this chat template.

        The function has a sandbox of its own, so that the template is compiled only once.
        """
        pool = SandboxPool(self.server, reused_seconds=TEMPLATE_SECONDS)
        return lambda *inputs: str(pool.call(TEMPLATE_SECONDS, "render", source, msgspec.json.encode(inputs)))

    def encode(self, text: str, add_special_tokens: bool, is_rendered: bool, max_tokens: int) -> list[int] | None:
        """Tokenizes the text, or returns None if it has more than `max_tokens` tokens."""
        token_ids = self._pool.call(TOKENIZE_SECONDS, "encode", text, add_special_tokens, is_rendered, max_tokens)
        return cast(list[int] | None, token_ids)
