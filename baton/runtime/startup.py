"""The one kind of error that a process reports as a single line before it exits."""


class StartupError(Exception):
    """The process cannot start. The message is one line that says what to change."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit in such a line."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
