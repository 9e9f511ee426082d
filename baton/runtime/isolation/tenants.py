"""The tenant to whom the current work is charged."""

from contextvars import ContextVar

ANONYMOUS = ""
"""The one tenant of a router that has no API keys."""

TENANT: ContextVar[str] = ContextVar("tenant", default=ANONYMOUS)
"""The tenant whose request the current task or thread works on, and to whom that work is charged."""
