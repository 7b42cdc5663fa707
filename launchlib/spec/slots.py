"""A pool's slots, and which of them a job gets."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import attrs

from launchlib.spec.facts import HostFacts
from launchlib.spec.host import Host

# A host's name, a GPU or "", and a number among the slots that have that GPU. The same in every pool.
Slot = tuple[str, str, int]
SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def visible_gpus(facts: HostFacts) -> tuple[str, tuple[str, ...]]:
    """The variable that would choose among the job's GPUs, and what each is called there."""
    found = re.match(rf"({'|'.join(SELECTORS)})='([^']*)'", facts.driver.selection)
    if found:
        return found[1], tuple(word.strip() for word in found[2].split(",")[: facts.gpus])
    return SELECTORS[0], tuple(map(str, range(facts.gpus)))


@attrs.frozen
class Stock:
    """What one host gives to a pool. If it has more slots than ``gpus``, they take these in turn."""

    host: Host
    selector: str = SELECTORS[0]
    gpus: tuple[str, ...] = ()

    @property
    def slots(self) -> list[Slot]:
        gpus = self.gpus or ("",)
        numbers = range(self.host.slots or len(gpus))
        return [(self.host.name, gpus[number % len(gpus)], number // len(gpus)) for number in numbers]

    def narrowed(self, slots: Sequence[Slot]) -> Host:
        """The host as a job with these slots sees it."""
        seen = {self.selector: ",".join(dict.fromkeys(gpu for _, gpu, _ in slots))} if self.gpus else {}
        return attrs.evolve(self.host, slots=len(slots), env={**self.host.env, **seen})


@attrs.frozen
class PoolSpec:
    """Each job takes ``ranks`` slots."""

    ranks: int
    stocks: tuple[Stock, ...]

    def count(self, without: Collection[str] = ()) -> int:
        return sum(len(stock.slots) for stock in self.stocks if stock.host.name not in without)

    def stock_of(self, name: str) -> Stock:
        return next(stock for stock in self.stocks if stock.host.name == name)

    def choose(self, taken: Collection[Slot], without: Collection[str] = ()) -> dict[str, list[Slot]]:
        """Free slots by host, or nothing if there are too few.

        As few hosts as can be; the last is the fullest that will do, which leaves room for larger jobs.
        """
        free = {
            stock.host.name: [slot for slot in stock.slots if slot not in taken]
            for stock in self.stocks
            if stock.host.name not in without
        }
        if sum(map(len, free.values())) < self.ranks:
            return {}
        chosen, needed = {}, self.ranks
        while needed:
            enough = [name for name in free if len(free[name]) >= needed]
            name = (min if enough else max)(enough or free, key=lambda name: len(free[name]))
            chosen[name] = free.pop(name)[:needed]
            needed -= len(chosen[name])
        return chosen

    def hosts_for(self, chosen: Mapping[str, Sequence[Slot]]) -> list[Host]:
        return [stock.narrowed(chosen[stock.host.name]) for stock in self.stocks if stock.host.name in chosen]
