"""The one kind of error that a process reports as a single line before it exits."""


class StartupError(Exception):
    """The process cannot start. The message is one line that says what to change."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's exception, for use in the message of a `StartupError`."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
