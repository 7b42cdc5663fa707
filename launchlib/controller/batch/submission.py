"""Puts all that a job needs on the cluster, and queues it."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import io
import shlex
import zipfile
from collections.abc import Callable
from pathlib import Path

import attrs

from launchlib.controller.agents.login_host import LoginHost
from launchlib.controller.batch import layout
from launchlib.controller.batch.mirror import Mirror
from launchlib.controller.preparing.preparer import Preparer
from launchlib.errors import HostError
from launchlib.jobstore import records
from launchlib.jobstore.events import StateChanged
from launchlib.jobstore.logs import JOURNAL, LogWriter
from launchlib.jobstore.receipts import Receipt
from launchlib.planning.request import Request
from launchlib.protocol import control, files
from launchlib.protocol.parcel import Parcel
from launchlib.protocol.stopmark import TERM_WARNS
from launchlib.spec.access import Access
from launchlib.spec.mapping import FrozenMap

_PACKAGES = ("launchlib", "attr", "attrs", "cloudpickle", "pathspec")  # All that a controller needs of srun.
_START = """\
# Runs launchlib with the first Python that is new enough.
fits() {{ "$1" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 10))' </dev/null 2>/dev/null; }}
try() {{ fits "$1" && exec "$1" -I -X utf8 "$folder/{runtime}" "$command" "$folder"; }}
command=$1 folder=$2
for python in {pythons}; do try "$python"; done
try "$(printf %s {activated} | bash 2>/dev/null)"
echo "found no Python 3.10 or newer on $(uname -n), and a detached job needs one." \\
  "Set EnvSpec(uv=True), python=... or activate=..." >&2
exit 1
"""


class Submission:
    def __init__(
        self, login: LoginHost, ask: control.StartJob, payload: bytes | Parcel, notice: Callable[[str], None]
    ) -> None:
        self._login, self._ask, self._payload = login, ask, payload
        self._preparer = Preparer(ask.request, login.link_set, notice)
        self._origin = ""

    async def furnish(self) -> None:
        """It may be cancelled, and then ``take_back`` leaves nothing."""
        login, ask = self._login, self._ask
        request, folder = ask.request, ask.folder
        assert request.hosts.slurm
        link, shipped = await self._preparer.furnish(login.host)
        self._preparer.close()
        python = self._preparer.question(request.lead_role, login.host, link, shipped).python
        self._origin = (
            str(folder) if link.is_local else await link.ask(files.MakeJobFolder(job=ask.record.id))
        )
        with contextlib.closing(LogWriter(folder)) as journal:
            journal.write(StateChanged(0, "waiting"))
        order = control.RunInAllocation(request=_for_the_cluster(request), shipped=shipped)
        contents: dict[str, bytes | Parcel] = {
            layout.START: _start_script(request, python),
            layout.RUNTIME: await asyncio.to_thread(_runtime),
            layout.ORDER: control.encode(order),
            layout.PAYLOAD: self._payload,
            layout.OUTPUT: b"",  # Slurm would leave it to the umask.
            JOURNAL: (folder / JOURNAL).read_bytes(),
        }
        await asyncio.gather(*(self._mirror.put(name, data) for name, data in contents.items()))
        # Better now than after hours in the queue. Only the user's own objects can fail to load.
        check = "check" if control.CODEC.dump(order)[0][1] else "nothing"
        code, _, complaint = await login.run(["sh", f"{self._origin}/{layout.START}", check, self._origin])
        if code:
            raise login.error(request.mask(complaint.strip()[-2000:]))

    async def submit(self) -> Receipt:
        """After ``furnish``. Gives the receipt that lies in the caller's folder from now on."""
        login, ask, origin = self._login, self._ask, self._origin
        slurm, is_copy = ask.request.hosts.slurm, origin != str(ask.folder)
        assert slurm
        access = Access.from_dict(ask.record.access)
        at_home = attrs.evolve(access.hosts, slurm=attrs.evolve(slurm, login=None))
        there = attrs.evolve(access, hosts=at_home, transport=None).to_dict()
        # Its ranks never outlive their controller, and no later one takes them up.
        record = attrs.evolve(ask.record, state="waiting", may_restart=True, has_roll=False)
        await self._mirror.put(records.FILE, attrs.evolve(record, access=there).to_bytes())
        job = await login.submit(*slurm._running(f"{origin}/{layout.OUTPUT}", _body(origin)), owned=False)
        receipt = Receipt(slurm_job=job, access=there, cluster=login.environ.get("SLURM_CLUSTERS"))
        try:
            await self._mirror.put(records.RECEIPT, receipt.to_bytes())
            if is_copy:
                receipt = attrs.evolve(receipt, access=ask.record.access, origin=origin)
                receipt.write(ask.folder)
                receipt.completed(record).write(ask.folder)
        except (OSError, HostError) as error:
            await login.run(["scancel", "--quiet", job])
            if isinstance(error, HostError):
                raise
            raise records.cannot_be_found_again(ask.folder, error) from None
        return receipt

    async def take_back(self) -> None:
        if self._preparer.shipper:
            await self._preparer.shipper.take_back()
        self._preparer.close()
        if self._origin:
            with contextlib.suppress(HostError):
                await self._mirror.remove()
        records.remove_folder(self._ask.folder)

    @property
    def _mirror(self) -> Mirror:
        return Mirror(self._login, self._origin, self._ask.folder)


def _for_the_cluster(request: Request) -> Request:
    """Of the caller's variables, only those that the job is to get."""
    environ, places = request.caller.environ, [None, *request.hosts]
    sent = {
        name for r in request.roles for host in places for name in request.env_of(r, host)._resolve(environ)
    }
    caller = attrs.evolve(request.caller, environ=FrozenMap((n, environ[n]) for n in environ if n in sent))
    return attrs.evolve(
        request, caller=caller, env=request.env | {TERM_WARNS: "1"}, detach=False, transport=None
    )


def _body(origin: str) -> str:
    """Any user may read a job's script, so it holds nothing but a path."""
    folder = shlex.quote(origin)
    return f"echo '{layout.RUN_BEGINS}'\nexec sh {folder}/{layout.START} run {folder}"


def _start_script(request: Request, python: str | None) -> bytes:
    def word(path: str) -> str:
        return '"$HOME"' + shlex.quote(path[1:]) if path.startswith("~/") else shlex.quote(path)

    versioned = (f"python3.{minor}" for minor in range(14, 9, -1))
    pythons = filter(None, [python, request.caller.python, "python3", *versioned])
    activated = f"{{ {request.env.activate or ':'}\n}} >/dev/null 2>&1 </dev/null; command -v python3"
    text = _START.format(
        runtime=layout.RUNTIME, pythons=" ".join(map(word, pythons)), activated=shlex.quote(activated)
    )
    return text.encode(errors="surrogateescape")


def _runtime() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(
        packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as runtime:
        runtime.write(Path(__file__).with_name("entry.py"), "__main__.py")
        for name in _PACKAGES:
            found = importlib.util.find_spec(name)
            assert found and found.origin
            root = Path(found.origin).parent
            for path in root.rglob("*.py"):
                runtime.write(path, path.relative_to(root.parent))
    return packed.getvalue()
