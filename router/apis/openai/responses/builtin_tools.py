"""The tools that OpenAI's API defines and that the client runs. The model sees each of them as a function."""

from typing import NamedTuple

from baton.router.validation import Json


class BuiltinTool(NamedTuple):
    description: str
    properties: Json
    required: list[str]
    field: str
    """The field of a call's item that holds the function's arguments, as an object."""
    defaults: Json
    """What that object must have, and the model may leave out."""
    item: Json
    """The other fields that a call's item must have."""

    @property
    def parameters(self) -> Json:
        return {"type": "object", "properties": self.properties, "required": self.required}


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_NUMBER = {"type": "integer"}

BUILTIN_TOOLS = {
    "tool_search": BuiltinTool(
        "Searches for more tools. Those that it finds can be called afterwards.",
        {"query": _TEXT},
        ["query"],
        field="arguments",
        defaults={},
        item={"execution": "client"},
    ),
    "shell": BuiltinTool(
        "Runs shell commands in order, and returns their output.",
        {"commands": _TEXTS, "timeout_ms": _NUMBER},
        ["commands"],
        field="action",
        defaults={"commands": [], "timeout_ms": None, "max_output_length": None},
        item={"environment": {"type": "local"}},
    ),
    "local_shell": BuiltinTool(
        "Runs a program, given as its name and its arguments, and returns its output.",
        {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _NUMBER},
        ["command"],
        field="action",
        defaults={"type": "exec", "command": [], "env": {}},
        item={},
    ),
    "apply_patch": BuiltinTool(
        "Creates, updates or deletes one file. Each line of `diff` begins with + to add it, with - to remove it, or "
        "with a space to keep it as context. In an update, a line of @@ begins each change. A new file has only + "
        "lines, and a deletion has an empty diff.",
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
        ["type", "path", "diff"],
        field="operation",
        defaults={"type": "update_file", "path": "", "diff": ""},
        item={},
    ),
}
"""A key is a tool's `type`, and its name for the model. Its calls are items of the type `<key>_call`."""
