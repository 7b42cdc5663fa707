"""What a communication backend contributes to a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from launchlib.spec.facts import HostFacts


class Backend:
    """What a communication library needs on a host, and what it sets for the ranks.

    To add one, subclass this, set ``name``, and override what differs. Set ``needs_gpus`` if each rank must
    have a GPU. Then pass an instance as ``Launcher(backend=...)``, or call ``backends.register``. The methods
    must be pure and the instance picklable, since a launch calls them in another process.
    """

    name: ClassVar[str]
    needs_gpus: ClassVar[bool] = False

    # By hand, because a frozen base would forbid a subclass to set its own options in __init__.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def modules(self) -> Sequence[str]:
        """The Python modules that each host must have. They are looked for, not imported."""
        return ("torch",)

    @property
    def programs(self) -> Sequence[str]:
        """The programs that each host must have on its PATH."""
        return ()

    @property
    def libraries(self) -> Sequence[str]:
        """The shared libraries that each host must be able to load."""
        return ()

    @property
    def process_group(self) -> str:
        """The name to give ``init_process_group``."""
        return self.name

    @property
    def setup(self) -> str:
        """Python source that each rank runs as soon as it has imported torch."""
        return ""

    @property
    def prepend(self) -> Mapping[str, str]:
        """Folders to put in front of each host's path variables."""
        return {}

    def problem(self, host: HostFacts, ranks: int) -> str | None:
        """Return why ``host`` cannot run ``ranks`` ranks with this backend, and the remedy; else None."""
        for module in self.modules:
            if module not in host.modules:
                return f"{host.python} has no module {module}. Install it, or set EnvSpec(python=...)"
        for program in self.programs:
            if program not in host.programs:
                return f"{program} is not on PATH"
        for library in self.libraries:
            if library not in host.libraries:
                return f"{library} cannot be loaded. Install it, or add its folder to LD_LIBRARY_PATH"
        if self.needs_gpus and not host.gpus:
            if said := host.driver.failure or host.driver.refusal:
                said = f": {said}"
            return (
                f"no GPU is visible{said}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend='gloo'"
            )
        if self.needs_gpus and not host.torch_has_gpu:
            return f"torch {host.torch_version} is a CPU build. Install a CUDA build, or use backend='gloo'"
        if self.needs_gpus and ranks > host.gpus:
            return f"{ranks} ranks need a GPU each, and {host.gpus} are visible. Lower the slots"
        return None

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        """Return variables for the ranks of ``host``, in a job of ``world_hosts`` hosts. The user's win."""
        return {}

    def mpirun_options(self, host: HostFacts) -> Sequence[str]:
        """Return options for the mpirun of ``host``, which ``host.mpi`` describes."""
        return ()

    def mpirun_wrapper(self, host: HostFacts) -> Sequence[str]:
        """Return words to put in front of each rank's command on ``host``, under mpirun."""
        return ()
