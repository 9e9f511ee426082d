"""The text work whose cost a client chooses: grammars, patterns, templates and long prompts.

Each method blocks while a sandbox does the work, so it is for `on_tenant_thread`. Each raises `SandboxError`.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Any, cast

import msgspec

from baton.protocol.grammars import COMPILE_SECONDS
from baton.protocol.workers import TextAssets
from baton.runtime.isolation.sandbox import ForkServer, SandboxPool
from baton.runtime.isolation.tenants import TENANT

SANDBOX_BYTES, ALL_SANDBOXES_BYTES = 512 << 20, 768 << 20
PATTERN_SECONDS = 5.0
TEMPLATE_SECONDS = 20.0
TOKENIZE_SECONDS = 120.0
_KNOWN_GRAMMARS = 4096


class TextSandbox:
    def __init__(self, assets: TextAssets) -> None:
        self.server = ForkServer("baton.router.text.in_sandbox:TextWork", assets, SANDBOX_BYTES, ALL_SANDBOXES_BYTES)
        self._pool = SandboxPool(self.server)
        self._checked = lru_cache(_KNOWN_GRAMMARS)(lambda _tenant, _digest: set[bool]())

    def special_in_grammars(self, token_ids: list[int]) -> list[int]:
        """Those that llguidance treats as special, which are not always those that the tokenizer does."""
        return list(self._pool.call(COMPILE_SECONDS, "special_in_grammars", token_ids))

    def check_grammar(self, grammar: str) -> None:
        """Agents send the same tools again and again, so a tenant's good grammars are remembered."""
        if not (verdict := self._checked(TENANT.get(), sha256(grammar.encode()).digest())):
            self._pool.call(COMPILE_SECONDS, "check_grammar", grammar)
            verdict.add(True)

    def gbnf_to_lark(self, grammar: str) -> str:
        return str(self._pool.call(COMPILE_SECONDS, "gbnf_to_lark", grammar))

    def size_of_pattern(self, pattern: str) -> int:
        """In bytes, once it is compiled, which writes out its repeats."""
        return int(self._pool.call(PATTERN_SECONDS, "size_of_pattern", pattern))

    def renderer(self, source: str) -> Callable[[list[dict[str, Any]], dict[str, Any]], str]:
        """It takes messages and arguments. It has a sandbox of its own, so that the template is compiled only once."""
        pool = SandboxPool(self.server, reused_seconds=TEMPLATE_SECONDS)
        return lambda *inputs: str(pool.call(TEMPLATE_SECONDS, "render", source, msgspec.json.encode(inputs)))

    def encode(self, text: str, add_special_tokens: bool, is_rendered: bool, most: int) -> list[int] | None:
        """None if it has more than `most` tokens."""
        token_ids = self._pool.call(TOKENIZE_SECONDS, "encode", text, add_special_tokens, is_rendered, most)
        return cast(list[int] | None, token_ids)
