"""Checks that an optional dependency is installed before it is imported, so that the error names the missing extra."""

from importlib.util import find_spec

from baton.protocol.workers import MediaRole
from baton.runtime.startup import StartupError


def require_media(role: MediaRole) -> None:
    if role == "speak" and not find_spec("piper"):
        advice = "run `pip install '.[media,speech]'` in a clone"
        raise StartupError(f"the speak role needs Baton's `speech` extra, which is GPL; {advice}")
    if not all(map(find_spec, ["PIL", "av", "cachetools", "diffusers"])):
        raise StartupError(f"the {role} role needs Baton's `media` extra; run `pip install '.[media]'` in a clone")
