"""Jobs with a planted hang, and healthy ones, for the tests and for benchmarks/hangs.py."""

import json
import random
import time
from pathlib import Path

import attrs

from launchlib import Launcher, Notice, Policy

SCRIPT = (Path(__file__).parent / "train.py").read_text()
MODELS = ("ddp", "fsdp2", "subgroups")
KINDS = {
    **dict.fromkeys(["sleeps", "holds the GIL", "prints", "exits", "is stopped"], "missing"),
    **dict.fromkeys(["other collective", "other shape", "other group"], "mismatch"),
    "slow": "straggler",
}
FAULTS = [*KINDS, "slow"]
HANG_TIMEOUT, CHECKPOINT = 10, 6  # Two checkpoints together take longer than the limit.


@attrs.frozen
class Case:
    number: int
    fault: str
    model: str
    size: int
    culprit: int = 0
    step: int = 2
    checkpoint: float = CHECKPOINT
    saves: tuple[int, ...] = (9, 19)

    @classmethod
    def draw(cls, seed, number, is_healthy=False):
        """Each fault meets each model. A mismatch has three ranks or more: of two, neither is the odd one."""
        chance = random.Random(f"{seed} {number}")
        fault, model = "none" if is_healthy else FAULTS[number % len(FAULTS)], MODELS[number % len(MODELS)]
        least = 3 if KINDS.get(fault) == "mismatch" else 2
        size = chance.choice([4, 6, 8] if model == "subgroups" else range(least, 9))
        step = 12 if fault == "slow" else chance.randint(1, 5)
        return cls(number, fault, model, size, chance.randrange(size), step)

    def start(self, cluster, **policy):
        hosts = f"node0:{self.size - self.size // 2},node1:{self.size // 2}"
        own = cluster.replace(hosts=hosts, policy=Policy(grace=0, **policy))
        return own.start(["python", "-c", SCRIPT, json.dumps(attrs.asdict(self))])


def connect(network, *modules):
    """The keepers import torch once, and ``modules``, which would cost each rank seconds."""
    warm = [*modules] or True
    hosts, env = network.hostset(4, count=2), {"OMP_NUM_THREADS": "1"}
    return Launcher(
        hosts, ssh=network.ssh, env=env, via="direct", backend="gloo", warm=warm, echo=False
    ).connect()


def first_accusation(cluster, case):
    """The first diagnosis that names a rank after the fault, or else the last; and the seconds it took."""
    with case.start(cluster) as job:
        next(event for event in job.events() if "planted" in getattr(event, "text", ""))
        deadline = time.monotonic() + 20
        while True:
            began = time.monotonic()
            diagnosis = job.diagnose()
            assert job.state == "running", job.wait(check=False).error()
            if diagnosis.ranks or began > deadline:
                return diagnosis, time.monotonic() - began
            time.sleep(0.3)


def is_right(case, diagnosis):
    return (diagnosis.kind, diagnosis.ranks) == (KINDS[case.fault], (case.culprit,))


def run_healthy(cluster, case, **policy):
    """Its result, its warnings, and what it was diagnosed as along the way."""
    with case.start(cluster, **policy) as job:
        seen = []
        while job.state == "running":
            seen.append(job.diagnose())
            time.sleep(2)
        result = job.wait(check=False)
        return result, [e.text for e in job.events() if isinstance(e, Notice) and e.warning], seen
