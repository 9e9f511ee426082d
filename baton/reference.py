"""Writes docs/settings.md from the settings' declarations: `make docs`."""

from baton.cli import COMMANDS, TITLES
from baton.flags import settings_of

INTRODUCTION = """\
# Settings

Every flag has a variable: `--max-model-len` is `BATON_MAX_MODEL_LEN`. The flag wins, and an empty variable counts
as unset. `baton serve` passes its settings on to the processes that it starts.

`make docs` writes this page from the declarations in each package's `settings.py`.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for group, title in TITLES.items():
        commands = ", ".join(f"`baton {name}`" for name, command in COMMANDS.items() if group in command.groups)
        lines += [f"## {title}", "", f"For {commands}.", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for setting in settings_of(group):
            default = "" if setting.default in (None, "") or setting.kind is bool else f"`{setting.default}`"
            choices = f". One of {', '.join(f'`{choice}`' for choice in setting.choices)}" if setting.choices else ""
            hiding = [name for name, command in COMMANDS.items() if setting.name in command.hidden]
            note = f". Set by `baton {hiding[0]}` itself" if hiding else ""
            lines.append(f"| `{setting.flag}` | {default} | {setting.help}{choices}{note}. |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
