"""Loads the logits processors that the operator has installed."""

import pkgutil
import re

from baton.engine.sample.logits_processors import ProcessorFactory
from baton.runtime.startup import StartupError, first_line


def load_processors(entries: tuple[str, ...]) -> dict[str, ProcessorFactory]:
    """Imports the factories that `name=module:factory` entries name. The name defaults to that of the factory."""
    factories = {}
    for entry in entries:
        if not (match := re.fullmatch(r"(?:([\w.-]+)=)?([\w.]+:(\w+))", entry)):
            raise StartupError(f"--logits-processors has {entry!r}; write name=module:factory")
        try:
            factories[match[1] or match[3]] = pkgutil.resolve_name(match[2])
        except Exception as error:  # Importing runs the operator's code, which may raise anything.
            raise StartupError(
                f"cannot load the logits processor {match[2]} ({first_line(error)}); install it, or set PYTHONPATH"
            ) from None
        if hasattr(factories[match[1] or match[3]], "update_state"):
            raise StartupError(f"the logits processor {match[2]} has vLLM's interface; rewrite it as in docs/api.md")
    return factories
