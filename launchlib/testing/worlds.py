"""The live ranks behind distributed tests: one session for each shape, all from one warm interpreter."""

from __future__ import annotations

import argparse
import os
import shlex
from typing import Any, NoReturn

import attrs
import pytest

from launchlib import Cluster, EnvSpec, HostError, Launcher, LaunchError, Session, Unavailable
from launchlib.cli import add_launcher_options, launcher_from
from launchlib.testing.marker import AS_LAUNCHER, Shape

_MOST_WORLDS = 8


class Worlds:
    def __init__(self, config: pytest.Config) -> None:
        self._launcher = _launcher(config)
        self.are_local = all(host.is_local for host in self._launcher.hosts)
        self.shipped = self._launcher.env.sync
        self._cluster: Cluster | None = None
        self._live: dict[Shape, Session] = {}
        self._refused: dict[Shape | None, HostError] = {}
        self._unclean: dict[Shape, LaunchError] = {}

    def find(self, shape: Shape) -> Session | None:
        session = self._live.pop(shape, None)
        if session and session.is_usable:
            return self._live.setdefault(shape, session)  # Last in the order: most recently used.
        if session:
            session.close()
        return None

    def open(self, shape: Shape) -> Session:
        """Skips the test if the hosts lack what the shape needs."""
        hosts, ranks = self._launcher.hosts, shape.world_size
        if (slots := sum(host.slots or ranks for host in hosts)) < ranks:
            pytest.skip(f"needs {ranks} ranks, and {hosts} has {slots} slots")
        changes: dict[str, Any] = {"hosts": hosts.spread(ranks)}  # Even two ranks talk over the network.
        changes.update(self._chosen("backend", shape.backend), **self._chosen("via", shape.via))
        if len(self._live) == _MOST_WORLDS:
            self.close(next(iter(self._live)))
        # A host that cannot be reached is waited for once, not once for each test.
        if not (error := self._refused.get(shape) or self._refused.get(None)):
            try:
                self._cluster = self._cluster or self._launcher.connect()
                return self._live.setdefault(shape, self._cluster.replace(**changes).session())
            except HostError as refusal:
                error = self._refused[shape if self._cluster else None] = refusal
        if isinstance(error, Unavailable):
            pytest.skip(str(error))
        raise error.with_traceback(None)

    def close(self, shape: Shape, is_spoiled: bool = False) -> None:
        """In a spoiled world, a tear-down that fails only follows from what has been reported."""
        if session := self._live.pop(shape, None):
            with session:
                try:
                    session.execute("runner.end()")  # Tears down the fixtures that are wider than a test.
                except LaunchError as error:
                    if not is_spoiled:
                        self._unclean[shape] = error

    def close_all(self) -> dict[Shape, LaunchError]:
        """Gives the tear-downs that have failed since the last call."""
        try:
            for shape, session in list(self._live.items()):
                self.close(shape, is_spoiled=not session.is_usable)
        finally:
            cluster, self._cluster = self._cluster, None
            if cluster:
                cluster.close()
        unclean, self._unclean = self._unclean, {}
        return unclean

    def _chosen(self, name: str, value: Any) -> dict[str, Any]:
        """``via="mpirun"`` in a marker keeps the mpirun and the options that the command line gave."""
        is_same = value in (AS_LAUNCHER, getattr(getattr(self._launcher, name), "name", AS_LAUNCHER))
        return {} if is_same else {name: value}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _launcher(config: pytest.Config) -> Launcher:
    parser = _Parser(add_help=False)
    add_launcher_options(parser)
    hosts = config.getoption("launchlib_hosts")
    try:
        flags = shlex.split(config.getoption("launchlib_options"))
        launcher = launcher_from(parser.parse_args(flags if hosts is None else [f"--hosts={hosts}", *flags]))
    except ValueError as error:
        raise pytest.UsageError(f"--launchlib-hosts or --launchlib-options: {error}") from None
    if launcher.hosts.share and len(launcher.hosts) > 1:
        raise pytest.UsageError(
            f"each of {len(launcher.hosts)} hosts runs this pytest, and would not hear of another's failure. "
            "Run it on one, with --launchlib-hosts=localhost or with hosts that it can log in to"
        )
    # The same for a world of one, which can then be forked from the same interpreter as the others.
    env = EnvSpec({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}) | launcher.env
    here = config.invocation_params.dir  # Another test may have changed the folder.
    if env.sync is None:
        env = EnvSpec(cwd=here) | env
    else:
        shipped = (here / os.path.expanduser(env.sync)).resolve()
        below = here.relative_to(shipped) if shipped in here.parents else None
        env = EnvSpec(cwd=below) | env | EnvSpec(sync=shipped)
    policy = attrs.evolve(launcher.policy, timeout=launcher.policy.timeout or config.option.launchlib_timeout)
    modules = launcher.warm if isinstance(launcher.warm, tuple) else ()
    return launcher.replace(env=env, policy=policy, warm=["pytest", *modules], echo=False)
