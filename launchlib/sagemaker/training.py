"""One host's part in a SageMaker training job."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from launchlib import SSH, EnvSpec, HostSet, Launcher, LaunchError, Mpirun, Plan, Result, Role, SpecError
from launchlib.parsing import SageMakerResources, read_sagemaker
from launchlib.sagemaker import login, variables
from launchlib.sagemaker.container import Container, decoded
from launchlib.sagemaker.description import Description
from launchlib.sagemaker.distribution import Distribution

Command = str | Sequence[str] | Role | Sequence[Role]
_PER_HOST = "sagemaker_mpi_num_of_processes_per_host"
_NO_COMPILER = "RUN_NEURON_PARALLEL_COMPILE is ignored; put neuron_parallel_compile in front of this command."


class Training:
    """This host's part in a SageMaker training job. Every host makes one, and calls ``run``.

    Args:
        distribution: An estimator's dict, or one of its names. None reads the hyperparameters.
        slots: The ranks on each host. None means its GPUs or Neuron cores.
        environ: Stands in for ``os.environ`` in looking for the container.
        options: Launcher's arguments, but for ``hosts``, ``via`` and ``elastic``.

    Attributes:
        launcher: The Launcher that all of this comes to.
        remark: Why SMDDP is not used where the distribution names it, or None.
    """

    def __init__(
        self,
        distribution: Mapping[str, Any] | str | None = None,
        *,
        slots: int | None = None,
        environ: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if taken := options.keys() & {"hosts", "via", "elastic"}:
            raise SpecError(f"SageMaker and the distribution decide {min(taken)}; leave it out")
        self._container = container = Container(dict(os.environ if environ is None else environ))
        written = container.hyperparameters()
        self._hyperparameters = {name: decoded(value) for name, value in written.items()}
        self._distribution = (
            Distribution.from_hyperparameters(self._hyperparameters)
            if distribution is None
            else Distribution.from_dict(distribution)
        )
        self._resources, hosts = self._find_hosts()
        self._description = Description(container, self._resources, written, self._distribution.groups)
        # Containers are new for every job, so nobody has seen their keys.
        options["ssh"] = options.get("ssh") or SSH(host_keys="accept-new")
        given = Launcher(hosts.with_slots(self._slots(slots)), via=self._distribution.via, **options)
        self.remark: str | None = None
        if given.backend == "auto" and self._distribution.wants_smddp:
            given = self._offer_smddp(given)
        self.launcher = self._with_variables(given)

    def plan(self, command: Command | None = None) -> Plan:
        """Return the ``Plan`` of what ``run(command)`` would start on all the hosts."""
        launcher, work = self._resolve(command)
        plan = launcher.plan(work)
        return attrs.evolve(plan, notes=(*plan.notes, *self._remarks()))

    def run(self, command: Command | None = None) -> Result:
        """Run ``command``, and return this host's ``Result`` once the whole job has succeeded.

        The default is ``sagemaker_program``, with the other hyperparameters as its flags. If the job fails,
        every host raises, and writes the cause to ``output/failure``.
        """
        try:
            self._refuse_to_be_a_rank()
            launcher, work = self._resolve(command)
            for remark in self._remarks() if launcher.echo else ():
                print(f"[launchlib] {remark}", file=sys.stderr, flush=True)
            with self._login():
                result = launcher.run(work)
        except LaunchError as error:
            self._container.record("failure", f"{error}\n")
            raise
        self._container.record("success")
        return result

    def _find_hosts(self) -> tuple[SageMakerResources, HostSet]:
        container = self._container
        own = {name: value for name, value in container.environ.items() if name.startswith("SM_")}
        own["SAGEMAKER_BASE_DIR"] = str(container.base)
        if self._distribution.groups:
            own["SM_DISTRIBUTION_INSTANCE_GROUPS"] = json.dumps(self._distribution.groups)
        if (resources := read_sagemaker(own)) is None:
            raise SpecError(
                f"this is no SageMaker container: it has neither {container.base}/input/config/"
                "resourceconfig.json nor SM_HOSTS. Use Launcher here, or set SAGEMAKER_BASE_DIR"
            )
        return resources, HostSet.detect(own)

    def _slots(self, given: int | None) -> int | None:
        if given is not None:
            return given
        if (count := self._hyperparameters.get(_PER_HOST)) is None:
            return None if self._description.gpus else self._description.neurons or None
        if not str(count).isdecimal():
            raise SpecError(f"the hyperparameter {_PER_HOST} must be a whole number, not {count!r}")
        return int(count)

    def _instance_type(self) -> str:
        """The toolkit's mpirun believes the estimator before the container."""
        is_mpi = isinstance(self._distribution.via, Mpirun)
        stated = self._hyperparameters.get("sagemaker_instance_type") if is_mpi else None
        return str(stated or self._resources.current_instance_type)

    def _offer_smddp(self, launcher: Launcher) -> Launcher:
        gpus = self._description.gpus
        if not self._container.has_smddp():
            why = "is not installed"
        elif not gpus:
            why = "needs GPUs"
        elif self._instance_type().startswith("ml.p5"):
            why = f"does not support {self._instance_type()}"
        else:
            return launcher.replace(backend="smddp")
        self.remark = f"SMDDP {why}, so the job runs without smddprun, on {'nccl' if gpus else 'gloo'}."
        return launcher

    def _remarks(self) -> list[str]:
        wants_compiler = self._container.environ.get("RUN_NEURON_PARALLEL_COMPILE") == "1"
        return [*filter(None, [self.remark]), *([_NO_COMPILER] if wants_compiler else [])]

    def _with_variables(self, launcher: Launcher) -> Launcher:
        """The user's settings win over the container's variables, and those over ours."""
        described = {host.name: self._description.variables(host.name) for host in launcher.hosts}
        first = described[launcher.hosts[0].name]
        alike = {k: v for k, v in first.items() if all(own.get(k) == v for own in described.values())}
        taken = {*alike, *launcher.env.vars, *self._container.environ} - {"SM_CURRENT_HOST"}
        hosts = [
            attrs.evolve(host, env={k: v for k, v in described[host.name].items() if k not in taken})
            for host in launcher.hosts
        ]
        return launcher.replace(
            hosts=HostSet(hosts, share=launcher.hosts.share), env=self._env(launcher, alike)
        )

    def _env(self, launcher: Launcher, described: Mapping[str, str]) -> EnvSpec:
        resources, env, is_mpi = self._resources, launcher.env, isinstance(launcher.via, Mpirun)
        ours = {
            "NCCL_DEBUG": self._distribution.nccl_debug,
            **described,
            **variables.for_network(self._instance_type(), is_mpi),
            **(variables.OPEN_MPI if is_mpi else {}),
        }
        if getattr(launcher.backend, "name", None) == "smddp":
            ours.update(variables.for_smddp(self._instance_type(), resources.hosts))
        defaults = EnvSpec(
            {name: value for name, value in ours.items() if name not in self._container.environ}
        )
        if not (is_mpi and len(resources.hosts) > 1):
            return defaults | env
        activate = "\n".join(filter(None, [login.ACTIVATE, env.activate]))
        python = env.python or (None if env.activate else sys.executable)
        return defaults | env | EnvSpec(activate=activate, python=python)

    def _resolve(self, command: Command | None) -> tuple[Launcher, Command]:
        if command is not None:
            return self.launcher, command
        if not (program := self._description.program):
            raise SpecError("there is no command; give one, or set the hyperparameter sagemaker_program")
        code = self._container.base / "code"
        env = EnvSpec(cwd=code, prepend={"PYTHONPATH": code}) | self.launcher.env
        words = ["bash" if program.endswith(".sh") else "python", program, *self._description.flags()]
        return self.launcher.replace(env=env), words

    def _login(self) -> contextlib.AbstractContextManager[None]:
        own, first = self._resources.current_host, self._resources.hosts[0]
        if isinstance(self.launcher.via, Mpirun) and own != first:
            return login.offered(own, self._container.environ)
        return contextlib.nullcontext()

    def _refuse_to_be_a_rank(self) -> None:
        if self._container.environ.keys() & {"TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"}:
            raise SpecError(
                "the training toolkit has started this program once per rank, so the job would start several "
                "times; take distribution= out of the estimator, and give it to launchlib instead"
            )
