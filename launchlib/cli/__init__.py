"""The ``launchlib`` command.

Each module's ``add_commands`` adds parsers with ``set_defaults(handler=...)``. A handler takes the parsed
arguments and returns the exit code.
"""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
from collections.abc import Sequence

from launchlib import JobFailed, LaunchError, SpecError
from launchlib.cli import launch
from launchlib.cli.signals import Interrupted, interruptible

_BAD_ARGUMENTS = 2
_COULD_NOT_RUN = 125  # As timeout(1) and env(1) have it.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    args = make_parser().parse_args(argv)
    try:
        with interruptible():
            code: int = args.handler(args)
            sys.stdout.flush()
            return code
    except Interrupted as interrupt:
        return 128 + interrupt.number
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except JobFailed as error:
        return _fail(error, error.result.returncode)
    except LaunchError as error:
        return _fail(error, _BAD_ARGUMENTS if isinstance(error, SpecError) else _COULD_NOT_RUN)
    finally:
        _drop_unwritable_output()


def make_parser() -> argparse.ArgumentParser:
    # With abbreviations, argparse would find fault with flags that belong to the user's command.
    exact = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="launchlib", description="Launch distributed training, and look after the jobs.")
    subparsers = parser.add_subparsers(
        required=True,
        metavar="COMMAND",
        parser_class=exact,  # type: ignore[call-overload]
    )
    for module in (launch,):
        module.add_commands(subparsers)
    return parser


def _fail(error: LaunchError, code: int) -> int:
    try:
        print(f"launchlib: {error}", file=sys.stderr)
    except OSError:
        pass  # The exit code still tells.
    return code


def _drop_unwritable_output() -> None:
    """Python would try again at exit, and replace the exit code with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
