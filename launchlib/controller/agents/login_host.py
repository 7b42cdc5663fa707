"""The host on which Slurm's commands run. Its one link carries them all, and the stream of every step."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import queue
import re
from collections.abc import Callable, Mapping, Sequence

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet
from launchlib.errors import HostError
from launchlib.protocol import orders
from launchlib.protocol.reports import HostNews, LinkLost, RelayEnded, RelayOutput
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host, HostSet
from launchlib.transport import slurm_job, srun
from launchlib.transport.slurm_job import SlurmJob
from launchlib.transport.stream import Stream

_ERROR_BYTES = 4096
_COMMAND_SECONDS = 300
_names = map(str, itertools.count())


class LoginHost:
    """``on_lost`` hears why, when the link is given up. ``environ`` is known once there is a link."""

    def __init__(self, access: Access, on_lost: Callable[[str], object] = lambda why: None) -> None:
        assert access.hosts.slurm
        self.host = access.hosts.slurm.login or Host("localhost")
        self.link_set = LinkSet(
            attrs.evolve(access, hosts=HostSet([self.host]), container=None), journal=False
        )
        self.environ: dict[str, str] = {}
        self.remarks = ""  # sbatch's, on the job that it took.
        self._on_lost, self._patience = on_lost, access.policy.lease + _COMMAND_SECONDS
        self._srun_options = access.hosts.srun_options
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._relays: dict[str, _Relayed] = {}
        self._connecting = asyncio.Lock()
        self._owned: str | None = None
        self._cancelling: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def is_in_touch(self) -> bool:
        return bool(self._link and not (self._link.lost or self._link.is_silent))

    @property
    def uncancelled(self) -> str | None:
        """After ``close``, the job that may still hold nodes. The agent leaves once it has cancelled."""
        loss = self._link and self._link.contact.lost
        return None if loss and loss.is_certain else self._owned

    async def link(self) -> Link:
        """Connected anew if it was lost."""
        async with self._connecting:
            if self._is_closed:
                raise self.error("the connection was closed")
            link = await self.link_set.link(self.host)
            if link is not self._link:
                link.machine, found = await link.ask(
                    orders.DescribeLogin(is_local=link.is_local), self._patience
                )
                self.environ = self.environ or srun.outside_any_job(found)
                self._link, link.listeners["login"] = link, self._hear
            return link

    async def run(self, argv: Sequence[str], input: str = "", **variables: str) -> tuple[int, str, str]:
        """Gives the exit code, the output and the errors."""
        link = await self.link()
        order = orders.RunCommand(argv=[*argv], env={**self.environ, **variables}, input=input)
        code, output, errors = await link.ask(order, self._patience)
        return code, output, errors

    async def submit(self, argv: Sequence[str], script: str, owned: bool = True) -> str:
        """Gives the job's id. One that is ``owned`` is cancelled when the link ends."""
        await self._require_known_srun_options()
        link = await self.link()
        order = orders.Submit(argv=[*argv], env=self.environ, script=script, is_owned=owned)
        job, cluster, said = await link.ask(order, self._patience)
        if not job:
            raise self.error(f"Slurm refused the job:\n{said}")
        self.remarks = said
        if cluster:
            self.environ["SLURM_CLUSTERS"] = cluster
        self._owned = job if owned else self._owned
        return job

    async def job(self, job: str) -> SlurmJob:
        """Raises Unanswered if scontrol fails, as it does for a job that ended some minutes ago."""
        code, output, errors = await self.run(slurm_job.question(job), **slurm_job.VARIABLES)
        if code:
            raise slurm_job.Unanswered(errors.strip() or output.strip())
        return slurm_job.parse(job, output)

    def error(self, why: str) -> HostError:
        return HostError({self.host.name: why})

    def open(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> Stream:
        """Start a program. For any thread, once there is a link."""
        assert self._link
        stream = _Relayed(self._link, self._loop, self._relays)
        stream.start(argv, self.environ if env is None else env)
        return stream

    async def close(self) -> None:
        if self._cancelling:
            await self._cancelling
        self._is_closed = True
        await self.link_set.close()

    async def _require_known_srun_options(self) -> None:
        """Before hours in the queue. srun reads its options up to --version, and asks slurmctld nothing."""
        if self._srun_options:
            code, _, errors = await self.run(["srun", "--test-only", *self._srun_options, "--version"])
            if code and re.search("(unrecognized|invalid) option|is ambiguous", errors):
                raise self.error(f"Slurm refused srun_options:\n{errors.strip()}")

    def _hear(self, link: Link, news: HostNews) -> None:
        if isinstance(news, RelayOutput | RelayEnded) and (stream := self._relays.get(news.relay)):
            stream.hear(news)
        elif isinstance(news, LinkLost) and not self._is_closed:
            self._on_lost(news.why)
            for stream in list(self._relays.values()):
                stream.close()
            # A silent agent cancels the job when its lease ends, but one that is gone may have been killed.
            if self._owned and link.contact.lost and link.contact.lost.is_certain:
                self._cancelling = asyncio.ensure_future(self._cancel(self._owned))
            self._owned = None

    async def _cancel(self, job: str) -> None:
        with contextlib.suppress(HostError):  # Then the job ends by itself, for want of steps.
            await self.run(["scancel", "--quiet", job])


class _Relayed:
    """A Stream. What it carries outlasts a dropped connection, as all messages of a link do."""

    def __init__(self, link: Link, loop: asyncio.AbstractEventLoop, open: dict[str, _Relayed]) -> None:
        self._link, self._loop, self._open = link, loop, open
        self._name = next(_names)
        self._output: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._errors = b""
        self._is_closed = self._has_ended = False

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._open[self._name] = self
        self._send(orders.OpenRelay(relay=self._name, argv=[*argv], env=dict(env)))
        if self._link.lost:
            self._errors = f"the login host was lost: {self._link.lost}".encode()
            self.close()

    def hear(self, news: RelayOutput | RelayEnded) -> None:
        if isinstance(news, RelayOutput) and news.is_error:
            self._errors = (self._errors + news.blob)[-_ERROR_BYTES:]
        else:
            self._output.put(news.blob)

    def read(self) -> bytes:
        data = b"" if self._has_ended or self._is_closed else self._output.get()
        self._has_ended = not data
        return data

    def write(self, data: bytes) -> None:
        """Never blocks: the link that writes here keeps to a window of its own."""
        if self._is_closed or self._has_ended:
            raise BrokenPipeError("the stream is closed")
        self._send(orders.WriteRelay(relay=self._name, blob=data))

    def close(self) -> None:
        if self._open.pop(self._name, None):
            self._is_closed = True
            self._output.put(b"")
            self._send(orders.CloseRelay(relay=self._name))

    def errors(self) -> str:
        return self._errors.decode(errors="replace")

    def _send(self, order: orders.LoginOrder[None]) -> None:
        with contextlib.suppress(RuntimeError):  # The controller is exiting.
            self._loop.call_soon_threadsafe(self._link.send, order)
