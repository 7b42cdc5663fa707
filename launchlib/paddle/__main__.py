"""``python -m launchlib.paddle``, in place of ``python -m paddle.distributed.launch``."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from launchlib.cli import exit_code_of
from launchlib.paddle.job import BACKENDS, run
from launchlib.paddle.settings import launcher_from_environ

_FLAGS = {
    "--ips": ("PADDLE_TRAINERS", "a static job's nodes, joined by commas"),
    "--start_port": ("PADDLE_START_PORT", "the port of each node's first worker"),
    "--master": ("PADDLE_MASTER", "in place of --ips: the first node's address:port"),
    "--nnodes": ("PADDLE_NNODES", "with --master: the number of nodes"),
    "--rank": ("PADDLE_RANK", "with --master: this node's place, from 0"),
    "--devices --gpus": ("PADDLE_DEVICES", "the GPUs to use, such as 0,1"),
    "--host": ("POD_IP", "this node's address"),
    "--nproc_per_node": ("PADDLE_NPROC_PER_NODE", "workers on this node; by default its GPUs, else 1"),
    "--elastic_server": ("PADDLE_ELASTIC_SERVER", "etcd's host:port"),
    "--job_id": ("PADDLE_ELASTIC_JOB_ID", "the same on every node, and new for every job"),
    "--np": ("PADDLE_ELASTIC_NP", "the number of nodes, or MIN:MAX"),
    "--max_restart": ("PADDLE_MAX_RESTART", "how often a failed job starts again"),
    "--log_dir": ("PADDLE_LOG_DIR", "the folder of workerlog.N; by default log"),
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    flags = {name: value for name, _ in _FLAGS.values() if (value := getattr(args, name)) is not None}
    environ = {**os.environ, **flags}

    def launch() -> int:
        launcher = launcher_from_environ(environ).replace(backend=args.backend)
        folder = environ.get("PADDLE_LOG_DIR") or "log"
        return run([args.script, *args.arguments], launcher, worker_logs=folder).returncode

    return exit_code_of(launch)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m launchlib.paddle", description="Run this node's part of a Paddle job.", allow_abbrev=False
    )
    for spellings, (variable, meaning) in _FLAGS.items():
        parser.add_argument(*spellings.split(), dest=variable, help=meaning)
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    parser.epilog = "A flag beats the variable that is named after it here."
    return parser


if __name__ == "__main__":
    sys.exit(main())
