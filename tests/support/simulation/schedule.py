"""A job and its faults, drawn from a seed."""

import random

import attrs

from launchlib import Policy

# These pass by themselves. A reset strikes at the start, and the end of the connection that it names.
PASSING = ["partition", "flap", "delay up", "delay down", "refuse", "stall", "black hole"]
RESETS = ["reset controller", "reset host", "reset both"]
FATAL = ["crash rank", "kill agent", "terminate agent", "power cut"]
OF_THE_CONTROLLER = ["stall", "sleep", "stop", "kill controller"]
FIRST_FAULT = 1.0  # The first logins are over by then.


@attrs.frozen
class Fault:
    """With no ``hosts``, it is the controller's."""

    kind: str
    hosts: tuple[str, ...]
    start: float
    end: float


@attrs.frozen
class Schedule:
    """``is_harmless``: the job has to succeed in its first attempt."""

    seed: int
    hosts: tuple[str, ...]
    policy: Policy
    is_elastic: bool
    is_detached: bool
    work: float
    faults: tuple[Fault, ...]
    is_harmless: bool

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        weather = dice.choices(["brief", "absence", "exile", "anything"], [4, 1, 1, 4])[0]
        hosts = tuple("abc"[: dice.choice([1, 2, 2, 2, 3])])
        lease, grace = dice.choice([(10, 10), (10, 10), (10, 60), (30, 10)])
        if weather == "anything" and dice.random() < 0.3:
            lease, grace = dice.choice([(2, 0), (10, 0), (4, 2)])
        is_detached = weather == "absence" or dice.random() < (0.8 if weather == "exile" else 0.4)

        def fault(kind, start, end, whom=None):
            some = hosts if dice.random() < 0.25 else (dice.choice(hosts),)
            return Fault(kind, some if whom is None else whom, round(start, 3), round(end, 3))

        def spell(start, end):
            """Several at once, often for all of the time."""
            for _ in range(dice.randint(1, 4)):
                first, last = sorted(dice.uniform(start, end) for _ in range(2))
                first, last = dice.choice([start, first]), dice.choice([end, last])
                kind = dice.choice([*PASSING, *RESETS, "refuse", "reset controller"])
                yield fault(kind, first, last, () if kind == "stall" and dice.random() < 0.5 else None)

        start = FIRST_FAULT + dice.uniform(0, 5)
        if weather == "brief":
            faults = []
            for _ in range(dice.choice([1, 1, 1, 2])):
                end = start + lease * dice.choice([dice.random(), dice.uniform(0.9, 0.999)])
                faults += spell(start, end)
                start = end + lease + 5
        elif weather == "absence":
            start += 6  # The launch is complete.
            end = start + lease * dice.uniform(1, 4)
            kind = dice.choice(["sleep", "kill controller", "partition"])
            faults = [fault(kind, start, end, hosts if kind == "partition" else ())]
        elif weather == "exile":  # The job outlasts it, so the others have to replace the host.
            start += 6
            end = start + lease * dice.uniform(2, 6)
            kind = dice.choice(["partition", "delay up", "delay down"])
            faults = [fault(kind, start, end, (dice.choice(hosts),)), *spell(start, start + lease)]
        else:
            faults = [*spell(start, start + lease * dice.uniform(0.5, 3))]
            for _ in range(dice.randint(0, 3)):
                start = FIRST_FAULT + dice.uniform(0, 2 * lease)
                kind = dice.choice([*FATAL, *FATAL, *OF_THE_CONTROLLER, "partition", "flap"])
                whom = () if kind in OF_THE_CONTROLLER else None
                faults.append(fault(kind, start, start + lease * dice.uniform(0.1, 3), whom))
        return cls(
            seed,
            hosts,
            Policy(lease=lease, grace=grace, restarts=dice.choice([0, 0, 1, 3])),
            is_elastic=dice.random() < (0.8 if weather == "exile" else 0.4),
            is_detached=is_detached,
            work=round(max(each.end for each in faults) * dice.uniform(0.5, 1) + dice.uniform(0, lease), 3),
            faults=tuple(faults),
            is_harmless=weather in ("brief", "absence"),
        )
