"""Paddle's workers as a role."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from launchlib import Backend, Launcher, Place, Result, Role, SpecError
from launchlib.paddle.logs import ROLE, Folder, make_folder, write_worker_logs
from launchlib.paddle.ports import Ports
from launchlib.paddle.settings import ENDPOINTS, START_PORT, launcher_from_environ

Command = str | Sequence[str]
BACKENDS = ("auto", "gloo", "nccl")


@attrs.frozen
class _Variables:
    backend: str
    ports: Ports | None

    def __call__(self, place: Place) -> dict[str, str | int]:
        if unusable := next((address for address in place.addresses if ":" in address), None):
            raise SpecError(f"Paddle cannot use the IPv6 address {unusable}; set an IPv4 Host(address=...)")
        backend = ("nccl" if place.has_gpus else "gloo") if self.backend == "auto" else self.backend
        everyone = self.ports.endpoints(place.endpoints[ROLE]) if self.ports else place.endpoints[ROLE]
        endpoints = ",".join(everyone)
        return {
            "PADDLE_TRAINER_ID": place.rank,
            "PADDLE_TRAINERS_NUM": place.world_size,
            "PADDLE_TRAINERS": ",".join(place.addresses),
            "PADDLE_CURRENT_ENDPOINT": everyone[place.rank],
            "PADDLE_TRAINER_ENDPOINTS": endpoints,
            "DISTRIBUTED_TRAINER_ENDPOINTS": endpoints,
            "PADDLE_MASTER": place.master,
            "PADDLE_DISTRI_BACKEND": backend,
            "PADDLE_RANK_IN_NODE": place.local_rank,
            "PADDLE_GLOBAL_RANK": place.rank,
            "PADDLE_GLOBAL_SIZE": place.world_size,
            "PADDLE_LOCAL_RANK": place.local_rank,
            "PADDLE_LOCAL_SIZE": place.local_world_size,
            "PADDLE_NNODES": len(place.addresses),
            "POD_IP": place.addresses[place.node_rank],
            **({"FLAGS_selected_gpus": place.local_rank} if backend == "nccl" else {}),
        }


def role(command: Command, *, backend: str = "auto", ports: int | str | None = None) -> Role:
    """Return a ``Role`` of Paddle workers that run ``command``, for a launcher with ``backend=None``.

    Args:
        backend: Paddle's: ``"gloo"``, ``"nccl"``, or ``"auto"``, which is nccl where every host has GPUs.
        ports: The first worker's port on every node, or ``address:port,...``. None finds free ones.
    """
    if backend not in BACKENDS:
        raise SpecError(f"Paddle's backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    variables = _Variables(backend, None if ports is None else Ports.read("ports", str(ports)))
    # No engine: Paddle's rank 0 listens on the master port itself, where torchrun would be in its way.
    return Role(ROLE, command, via="direct", ports=True, rank_env=variables)


def run(
    command: Command, launcher: Launcher | None = None, *, worker_logs: Folder = "log", check: bool = True
) -> Result:
    """Run ``command`` as Paddle's workers, wait for them, and return the ``Result``.

    Args:
        launcher: Where to run. None means the job that Paddle's own variables describe.
        worker_logs: The local folder for the ``workerlog.N`` files.
        check: Whether a job that fails raises JobFailed.
    """
    launcher = launcher_from_environ() if launcher is None else launcher
    if not isinstance(launcher, Launcher):
        raise SpecError(f"launcher must be a Launcher, not {type(launcher).__name__}")
    backend = launcher.backend.name if isinstance(launcher.backend, Backend) else "auto"
    given = launcher.env.vars
    workers = role(command, backend=backend, ports=given.get(ENDPOINTS) or given.get(START_PORT))
    is_one_node = bool(launcher.hosts.share or (launcher.elastic and launcher.elastic.etcd))
    folder = make_folder(worker_logs)
    # In a thread, so that what the workers print after Ctrl-C is written too.
    with ThreadPoolExecutor(1) as pool, launcher.replace(backend=None).start(workers) as job:
        copying = pool.submit(write_worker_logs, job, folder, by_local_rank=is_one_node)
        result = job.wait(check=check)
        copying.result()
        return result
