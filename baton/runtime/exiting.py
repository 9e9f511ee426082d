"""How a command's process ends: with one line for the errors that a user can cure, and the right status."""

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
    """The process ends with the block, however that ends, and runs no destructor.

    Python's own exit would wait for a step that hangs. It would also destroy NCCL's communicators, which waits for
    the CUDA graphs that captured them, and so for ever.
    """
    try:
        with reporting_errors():
            yield
    except SystemExit as ending:
        if isinstance(ending.code, str):
            lifeline.report(ending.code)
        exit_at_once(ending.code if isinstance(ending.code, int) else int(ending.code is not None))
    except BaseException:
        traceback.print_exc()
        exit_at_once(1)
    exit_at_once(0)


def exit_at_once(status: int) -> NoReturn:
    with suppress(OSError):
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
