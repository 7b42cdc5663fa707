"""``python -m launchlib.sagemaker``: the entry point of every container of a training job."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence

from launchlib import LaunchError, Policy, SpecError
from launchlib.cli import exit_code_of
from launchlib.sagemaker import Training
from launchlib.sagemaker.container import Container

_POLICY = {
    "timeout": "for the whole job",
    "stall_timeout": "without output from any rank",
    "hang_timeout": "for a collective that waits",
    "join_timeout": "for the other hosts to start (default: 900)",
    "grace": "between SIGTERM and SIGKILL (default: 10)",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return exit_code_of(lambda: _launch(args))


def _launch(args: argparse.Namespace) -> int:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    # SageMaker starts a container with the one argument "train".
    command = None if words in ([], ["train"]) else words[0] if len(words) == 1 else words
    try:
        training = _training(args)
    except LaunchError as error:
        if not args.plan:
            Container(os.environ).record("failure", f"{error}\n")
        raise
    if args.plan:
        print(training.plan(command))
    else:
        training.run(command)
    return 0


def _training(args: argparse.Namespace) -> Training:
    distribution = args.distribution
    if distribution and distribution.lstrip().startswith("{"):
        try:
            distribution = json.loads(distribution)
        except ValueError as error:
            raise SpecError(f"--distribution takes a name or JSON, in double quotes: {error}") from None
    limits = {name: value for name in (*_POLICY, "restarts") if (value := getattr(args, name)) is not None}
    backend = None if args.backend == "none" else args.backend
    return Training(distribution, slots=args.slots, backend=backend, policy=Policy(**limits))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m launchlib.sagemaker",
        usage="%(prog)s [FLAGS] [COMMAND [ARGUMENTS]]",
        description="Run this host's part of a SageMaker training job.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help="what one rank runs (default: from the hyperparameters)")
    add("--distribution", help="torch_distributed, pytorchddp, smdistributed, or an estimator's dict as JSON")
    add("--slots", type=int, metavar="N", help="ranks on each host (default: its GPUs, else 1)")
    add("--backend", default="auto", metavar="NAME", help="auto, none, gloo, nccl, smddp, ucc or a plugin")
    for name, meaning in _POLICY.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="SECONDS", help=meaning)
    add("--restarts", type=int, metavar="N", help="how often a failed job starts again")
    add("--plan", action="store_true", help="print what would run, and touch no host")
    return parser


if __name__ == "__main__":
    sys.exit(main())
