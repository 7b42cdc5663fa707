"""The ``launchlib`` command.

Each module's ``add_commands`` adds parsers with ``set_defaults(handler=...)``. A handler takes the parsed
arguments and returns the exit code.
"""

from __future__ import annotations

import argparse
import functools
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

from launchlib import JobFailed, LaunchError, SpecError
from launchlib.cli import collectives, jobs, launch
from launchlib.cli.options import add_launcher_options, launcher_from
from launchlib.cli.signals import Interrupted, die_by, interruptible
from launchlib.cli.streams import BAD_ARGUMENTS, COULD_NOT_RUN, drop_unwritable_output, say

__all__ = ["add_launcher_options", "exit_code_of", "launcher_from", "main"]

# What people who come from torchrun and mpirun type.
_BORROWED_FLAGS = {
    **dict.fromkeys(("nproc-per-node", "np", "n"), "give the ranks per host with --slots"),
    **dict.fromkeys(("nnodes", "node-rank", "host", "standalone"), "name the hosts with --hosts"),
    **dict.fromkeys(("master-addr", "master-port"), "launchlib finds an address and a free port"),
    "m": "write the command as python -m MODULE",
    "x": "use --env NAME=VALUE or --forward NAME",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the ``launchlib`` command with ``argv``, by default this process's, and return its exit code."""
    parser = _make_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = _BORROWED_FLAGS.get(unknown[0].partition("=")[0].lstrip("-").replace("_", "-"))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}" + (f"; {hint}" if hint else ""))
    return exit_code_of(lambda: args.handler(args))


def exit_code_of(action: Callable[[], int]) -> int:
    """Call ``action`` as the body of a command, and return its exit code.

    launchlib's errors become a message and an exit code, and signals stop the jobs that it has started.
    """
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(str(message).removeprefix("launchlib: "))
            code = action()
            if sys.stdout:
                sys.stdout.flush()
            return code
    except Interrupted as interrupt:
        drop_unwritable_output()
        return die_by(interrupt.number)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except JobFailed as error:
        say(error)
        return error.result.returncode
    except (LaunchError, OSError) as error:
        say(error)
        return BAD_ARGUMENTS if isinstance(error, SpecError) else COULD_NOT_RUN
    finally:
        drop_unwritable_output()


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Too slow for every command to import.

        print(f"launchlib {version('launchlib')}")
        parser.exit()


def _make_parser() -> argparse.ArgumentParser:
    # With abbreviations, argparse would find fault with flags that belong to the user's command.
    exact = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="launchlib", description="Launch distributed training, and look after the jobs.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(
        required=True,
        metavar="COMMAND",
        parser_class=exact,  # type: ignore[call-overload]
    )
    for module in (launch, jobs, collectives):
        module.add_commands(subparsers)
    return parser
