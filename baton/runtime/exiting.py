"""Ends a command's process with the right exit status, and with one line for an error that the user can fix."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from baton.runtime import lifeline
from baton.runtime.startup import StartupError


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns a `StartupError`, Ctrl-C or a broken pipe into an exit status, with no traceback."""
    try:
        yield
    except StartupError as error:
        lifeline.report(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; a normal exit would try to write the rest
        os._exit(141)


@contextmanager
def exiting_at_once() -> Iterator[None]:
    """Ends the process when the block ends, for whatever reason, without running any destructor.

    Python's normal exit would wait for an engine step that hangs. It would also destroy NCCL's communicators, which
    waits for the CUDA graphs that captured them, and so never returns.
    """
    try:
        with reporting_errors():
            yield
    except SystemExit as ending:
        if isinstance(ending.code, str):
            lifeline.report(ending.code)
        if isinstance(ending.code, int):
            exit_at_once(ending.code)
        exit_at_once(0 if ending.code is None else 1)
    except BaseException:
        traceback.print_exc()
        exit_at_once(1)
    exit_at_once(0)


def exit_at_once(status: int) -> NoReturn:
    """Flushes the logs and the output, and ends the process without Python's clean-up."""
    with suppress(OSError):
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
