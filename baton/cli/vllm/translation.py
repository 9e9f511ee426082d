"""Applies the table of vLLM's flags to a command line."""

from dataclasses import dataclass, field

from baton.cli.options import Option, Vocabulary
from baton.cli.vllm.rows import Refusal, Row, Use
from baton.cli.vllm.table import ALIASES, ROWS
from baton.runtime.startup import StartupError

_ROW_OF = {flag: row for row in ROWS for flag in row.flags}
VOCABULARY = Vocabulary(
    {flag: takes for row in ROWS for flag, takes in row.flags.items()}, aliases=ALIASES, abbreviated=frozenset(_ROW_OF)
)


@dataclass
class Translated:
    """A command line in Baton's own terms."""

    options: dict[str, Option] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables to set."""
    notes: list[str] = field(default_factory=list)
    """A line for the log about each flag that was accepted and sets nothing."""
    _given: dict[str, Option] = field(default_factory=dict)
    """For each of `options`, the flag that the user has written."""

    def set(self, option: Option, given: Option) -> None:
        """The command line wins over the file, but within one of them, two names for a setting must agree."""
        other = self._given.get(option.flag)
        if other and bool(other.place) == bool(given.place) and self.options[option.flag].values != option.values:
            raise StartupError(f"{other.source} and {given.source} both set {option.flag}; give one of them")
        self.options[option.flag], self._given[option.flag] = option, given


def translate(options: dict[str, Option]) -> Translated:
    """Raises a `StartupError` with a line for each refusal, so that one try shows all that has to change."""
    line = {flag: option.values[-1] for flag, option in options.items() if option.values}
    result = Translated()
    refusals: dict[str, list[str]] = {}
    idle: dict[Row, list[str]] = {}
    for flag, option in options.items():
        if (row := _ROW_OF.get(flag)) is None:
            result.set(option, given=option)
            continue
        try:
            translation = row.translate(Use(flag, option.values, line))
        except Refusal as refusal:
            refusals.setdefault(str(refusal), []).append(option.source)
            continue
        if not translation and row.verdict != "refused":
            idle.setdefault(row, []).append(flag)
        for name, value in translation.items():
            if name.startswith("-"):
                place = option.place if name == flag else f"{option.source}: "
                result.set(Option(name, (value,), place), given=option)
            else:
                result.variables[name] = value
    if refusals:
        raise StartupError("\n".join(f"{', '.join(flags)}: {reason}" for reason, flags in refusals.items()))
    result.notes = [
        f"no need for {', '.join(flags)}{'' if row.verdict == 'accepted' else ' as given here'}: {row.text}"
        for row, flags in idle.items()
    ]
    return result
