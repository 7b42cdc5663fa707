"""The flags of a ``launchlib run``, stored with its job for ``launchlib restart``."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from launchlib import EnvSpec, JobInfo, LaunchError, SpecError

_FILE = "flags.json"
_VERSION = 1
_SHORTEST_SECRET = 8  # A shorter value is more likely a switch, such as "true".


def save(args: argparse.Namespace, env: EnvSpec, folder: Path) -> None:
    """Of a secret in ``--env`` only the name is stored. With one anywhere else, nothing is."""
    flags = {name: value for name, value in vars(args).items() if name not in ("handler", "version")}
    named = [(text.partition("=")[0], text) for text in args.env]
    flags["env"] = [text for name, text in named if not env.is_secret(name)]
    needs = [name for name, _ in named if env.is_secret(name)]
    text = json.dumps(flags)
    secrets = [value for name, value in [*os.environ.items(), *env.vars.items()] if env.is_secret(name)]
    if any(map(env.is_secret, re.findall(r"(\w+)=", text))) or any(
        len(value) >= _SHORTEST_SECRET and json.dumps(value)[1:-1] in text for value in secrets
    ):
        return
    with contextlib.suppress(OSError):  # A full disk is reported by the job, and stops nothing.
        (folder / _FILE).touch(0o600)
        stored = {"version": _VERSION, "cwd": os.getcwd(), "flags": flags, "needs": needs}
        (folder / _FILE).write_text(json.dumps(stored))


def load(job: JobInfo, defaults: dict[str, Any]) -> tuple[argparse.Namespace, str]:
    """The flags, and the folder in which they were given."""
    path = job.log_dir / _FILE
    if not path.exists():
        raise SpecError(
            f"job {job.id} cannot be restarted from here: it was not started by `launchlib run`, "
            "or its command held a secret. Start it again as before"
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _VERSION or not stored["flags"].keys() <= defaults.keys():
            raise LaunchError(f"{path} needs a newer launchlib; upgrade it")
        args = argparse.Namespace(**{**defaults, **stored["flags"]})
        if missing := [name for name in stored["needs"] if name not in os.environ]:
            raise SpecError(f"the value of {missing[0]} is a secret, and was not stored; export it first")
        args.env = [*args.env, *(f"{name}={os.environ[name]}" for name in stored["needs"])]
        return args, os.fspath(stored["cwd"])
    except LaunchError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise LaunchError(f"{path} is damaged ({error!r}); start the job again as before") from None
