"""A job and its faults, drawn from a seed."""

import random

import attrs

ENGINES = {"direct": 7, "openmpi4": 4, "openmpi5": 2, "mpich": 2, "torchrun": 2}
RANK_FAULTS = {
    "raise": "raised ValueError",
    "raise then block": "raised ValueError",
    "exit": "exited with code 3",
    "segfault": "SIGSEGV",
    "kill rank": "SIGKILL",
}
HOST_FAULTS = ["kill agent", "kill keeper", "kill engine", "kill host", "cut"]
CALLER_FAULTS = ["stop", "interrupt", "kill caller", "kill controller"]
DETACHED = ["detach", "close laptop", "delete files", "delete folder", "reboot"]
# These pass, and must cost nothing.
OUTAGES = ["blip", "reset controller", "reset host", "sshd away", "handshakes dropped", "jump host down"]
NEIGHBOURS = {"greedy neighbour": "Too many open files", "full disk": "No space left on device"}
PASSING = [*OUTAGES, "stall agent", "stall controller", "stall log", "remove socket", *NEIGHBOURS]
ALONE = ["none", "return at once", "interrupt a service"]  # With no second fault.
FAULTS = [*RANK_FAULTS, "hang", *HOST_FAULTS, *CALLER_FAULTS, *DETACHED, *PASSING, *ALONE]
HARMLESS = [*PASSING, *DETACHED, "none", "return at once"]
_LOCAL = [
    *RANK_FAULTS,
    "hang",
    *HOST_FAULTS[:3],
    *CALLER_FAULTS,
    "detach",
    "stall agent",
    "stall log",
    "none",
]
_MOMENTS = ["launch", "agent", "keeper", "first rank", "training", "training"]


@attrs.frozen
class Case:
    """``fault`` strikes ``rank`` or its host. ``second`` goes on meanwhile if it passes, or else follows."""

    number: int
    fault: str
    second: str | None
    kind: str  # "plain", or one that has to recover: "restarts" or "elastic".
    via: str
    has_torch: bool
    is_local: bool
    rank: int
    second_rank: int
    moment: str
    delay: float
    habits: tuple[str, ...]
    may_finish: bool  # The ranks are free to end well right after the fault: the job must fail all the same.

    @classmethod
    def draw(cls, seed, number):
        """The first fault goes round, so that any stretch of ``len(FAULTS)`` jobs has them all."""
        dice, fault = random.Random(f"{seed}/{number}"), FAULTS[number % len(FAULTS)]
        is_fatal = fault in (*RANK_FAULTS, *HOST_FAULTS)
        second = dice.choice(_seconds(fault)) if fault not in ALONE and dice.random() < 0.4 else None
        kind = dice.choice(["plain", "plain", "restarts", "elastic"])
        if fault == "hang" or second not in (None, *PASSING) or second in NEIGHBOURS:
            kind = "plain"
        elif fault in NEIGHBOURS or (fault == "reboot" and kind != "plain"):
            kind = dice.choice(["plain", "restarts"])
        elif fault in ("kill host", "cut") and kind == "restarts":
            kind = "elastic"
        vias = {name: share for name, share in ENGINES.items() if (name, fault) != ("direct", "kill engine")}
        via = dice.choices(list(vias), list(vias.values()))[0]
        has_torch = via == "torchrun" or (via != "direct" and dice.random() < 0.25)
        has_torch |= fault == "return at once"
        is_alone = second is None and kind == "plain"
        size = 2 if has_torch else 4
        rank, second_rank = dice.randrange(size), dice.randrange(size)
        if fault in ("kill host", "cut", "kill agent") or second in RANK_FAULTS:
            second_rank = size - 1 - rank
        moments = _MOMENTS if is_alone and fault != "hang" else ["training"]
        return cls(
            number,
            fault,
            second,
            kind,
            via,
            has_torch,
            is_local=is_alone and fault in _LOCAL and not has_torch and dice.random() < 0.3,
            rank=rank,
            second_rank=second_rank,
            moment=dice.choice(moments[-3:] if fault in PASSING else moments),
            delay=round(dice.random() ** 2 * 0.4, 3),
            habits=tuple(habit for habit in ("litter", "stubborn") if dice.random() < 0.5),
            may_finish=is_fatal and is_alone and dice.random() < 0.5,
        )

    @property
    def size(self):
        """Importing torch is most of what a run costs, so those jobs have one rank on each host."""
        return 2 if self.has_torch else 4

    @property
    def faults(self):
        """Each with the rank that it strikes."""
        return [(self.fault, self.rank), *([(self.second, self.second_rank)] if self.second else [])]

    @property
    def is_harmless(self):
        return all(fault in HARMLESS for fault, _ in self.faults)

    @property
    def has_to_recover(self):
        return self.kind != "plain" and self.fault in (*RANK_FAULTS, *HOST_FAULTS)

    def has(self, *names):
        return any(fault in names for fault, _ in self.faults)


def _seconds(fault):
    if fault in DETACHED:
        return ["reset host", "reset controller", "stall agent"]
    if fault in CALLER_FAULTS or fault == "hang":
        return [*OUTAGES, "stall agent"]
    fatal = ["raise", "kill rank", "stop", "stop"] if fault not in PASSING else []
    like = NEIGHBOURS if fault in NEIGHBOURS else [fault]
    return [other for other in [*PASSING, *fatal] if other not in like]
