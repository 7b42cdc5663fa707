"""``verify`` and ``benchmark``."""

from __future__ import annotations

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

from launchlib import Launcher, LaunchError, SpecError
from launchlib.cli.options import add_launcher_options, given_flags, launcher_from

if TYPE_CHECKING:
    from launchlib.cli.options import Subparsers
    from launchlib.collectives import Benchmark, Links, Verification

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_SIZE_STEP = 4


def add_commands(subparsers: Subparsers) -> None:
    add = _add_parser(subparsers, "verify", "check that a backend's collectives give right results", _verify)
    add("--sizes", type=_numbers, metavar="N,...", help="world sizes (default: 1,2,3,4)")
    add("--checks", type=_words, metavar="NAME,...", help="such as all_reduce,timeout (default: all)")

    add = _add_parser(subparsers, "benchmark", "time collectives, or find a slow host", _benchmark)
    add("--collectives", type=_words, metavar="NAME,...", help="such as all_gather (default: all_reduce)")
    add("--sizes", type=_byte_sizes, metavar="BYTES,...", help="such as 1K,1M, or a range (default: 4:4M)")
    add("--modes", type=_words, metavar="MODE,...", help="blocking, non-blocking (default: both)")
    add("--dtype", help="float32 (the default), float64, float16, bfloat16, int32 or int64")
    add("--pairs", type=_pairs, metavar="FROM:TO,...", help="time send_recv between these ranks")
    add("--iterations", type=int, metavar="N", help="timed calls at each size (default: 20; pairwise: 10)")
    add("--compare", type=_words, metavar="BACKEND,...", help="run these too; mpi stands for mpi4py")
    add("--plot", metavar="FILE", help="also draw the result, as .png, .svg or .pdf")
    add("--pairwise", action="store_true", help="time every link between hosts, and point at slow ones")
    add("--slowdown", type=float, metavar="TIMES", help="how much slower a slow link is (default: 3)")


def _add_parser(subparsers: Subparsers, name: str, summary: str, handler: object) -> Any:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    add = parser.add_argument
    add("--api", choices=["torch", "mpi4py"], help="default: torch, or mpi4py with --backend none")
    add("--format", choices=["table", "csv", "json"], default="table")
    add_launcher_options(parser)
    return add


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _numbers(text: str) -> list[int]:
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in _words(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 2,4,8")
    return list(map(int, _words(text)))


def _pairs(text: str) -> list[tuple[int, int]]:
    found = [re.fullmatch("([0-9]{1,9}):([0-9]{1,9})", word) for word in _words(text)]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 0:1,2:3")
    return [(int(pair[1]), int(pair[2])) for pair in found if pair]


def _byte_sizes(text: str) -> list[int]:
    sizes = []
    for word in _words(text):
        ends = [re.fullmatch("([0-9]{1,12}) ?([kmg]?)(?:i?b)?", end) for end in word.lower().split(":", 1)]
        values = [int(end[1]) * _UNITS[end[2]] if end else 0 for end in ends]
        size, last = values[0], values[-1]
        if not 0 < size <= last:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 64K, nor a range such as 4:4M")
        while size < last:
            sizes.append(size)
            size *= _SIZE_STEP
        sizes.append(last)
    return sizes


def _launcher(args: argparse.Namespace) -> Launcher:
    """What a library prints in the ranks must not land in the middle of CSV or JSON."""
    launcher = launcher_from(args)
    return launcher if args.format == "table" else launcher.replace(echo=False)


def _verify(args: argparse.Namespace) -> int:
    from launchlib.collectives import verify

    return _report(verify(_launcher(args), **given_flags(args, "sizes", "checks", "api")), args)


def _benchmark(args: argparse.Namespace) -> int:
    from launchlib.collectives import benchmark

    if args.pairwise:
        return _pairwise(args)
    if args.slowdown is not None:
        raise SpecError("--slowdown has no effect without --pairwise")
    if args.plot is not None:
        _check_plot_path(args.plot)
    launcher = _launcher(args)
    others = [_with_backend(launcher, name) for name in args.compare or ()]
    options = given_flags(args, "collectives", "sizes", "modes", "dtype", "pairs", "iterations")
    result = benchmark(launcher, api=args.api, **options)
    try:
        for other in others:
            result += benchmark(other, **options)
    finally:
        code = _report(result, args)  # A backend that cannot run must not cost the others' figures.
    if args.plot is not None:
        try:
            result.plot().savefig(args.plot)
        except OSError as error:
            raise LaunchError(f"the plot cannot be written: {error}") from None
    return code


def _check_plot_path(path: str) -> None:
    """Before the measuring, which may take minutes."""
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise SpecError(f"--plot takes a file that ends in .png, .svg or .pdf, not {path!r}")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise SpecError(f"there is no folder {folder} for --plot")


def _with_backend(launcher: Launcher, name: str) -> Launcher:
    if name != "mpi":
        return launcher.replace(backend=name)
    return launcher.replace(backend=None, via=launcher.via if launcher.via.name == "mpirun" else "mpirun")


def _pairwise(args: argparse.Namespace) -> int:
    from launchlib.collectives import pairwise

    if unused := given_flags(args, "collectives", "modes", "dtype", "pairs", "compare", "plot"):
        raise SpecError(f"--{next(iter(unused))} does not go with --pairwise")
    options = given_flags(args, "slowdown", "iterations", "api")
    if args.sizes:
        if len(args.sizes) > 1:
            raise SpecError("--pairwise takes one size, such as --sizes 4M")
        options["size"] = args.sizes[0]
    return _report(pairwise(_launcher(args), **options), args)


def _report(result: Verification | Benchmark | Links, args: argparse.Namespace) -> int:
    render = {"table": result.__repr__, "csv": result.to_csv, "json": result.to_json}[args.format]
    print(render().rstrip("\n"))
    return 0 if result.ok else 1
