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
from launchlib.sagemaker.container import Container
from launchlib.sagemaker.distribution import Distribution

Command = str | Sequence[str] | Role | Sequence[Role]
_PER_HOST = "sagemaker_mpi_num_of_processes_per_host"


class Training:
    """Every host makes one, and calls ``run``.

    ``distribution`` is an estimator's dict or one of its names; ``None`` reads the hyperparameters. ``slots``
    is the ranks on each host, by default its GPUs. ``environ`` stands for ``os.environ`` in looking for the
    container. ``options`` are Launcher's, but for ``hosts`` and ``via``.

    ``launcher`` is the outcome. ``remark`` says why SMDDP is not used where the distribution names it.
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
        self._hyperparameters = container.hyperparameters()
        self._distribution = (
            Distribution.from_hyperparameters(self._hyperparameters)
            if distribution is None
            else Distribution.from_dict(distribution)
        )
        self._resources, hosts = self._find_hosts()
        self._gpus = container.count_gpus()
        # Containers are new for every job, so nobody has seen their keys.
        options["ssh"] = options.get("ssh") or SSH(host_keys="accept-new")
        given = Launcher(hosts.with_slots(self._slots(slots)), via=self._distribution.via, **options)
        self.remark: str | None = None
        if given.backend == "auto" and self._distribution.wants_smddp:
            given = self._offer_smddp(given)
        self.launcher = given.replace(env=self._env(given))

    def plan(self, command: Command | None = None) -> Plan:
        """What all the hosts would run."""
        launcher, work = self._resolve(command)
        plan = launcher.plan(work)
        return attrs.evolve(plan, notes=(*plan.notes, self.remark)) if self.remark else plan

    def run(self, command: Command | None = None) -> Result:
        """Returns when the whole job has succeeded, or raises on every host and writes ``output/failure``.

        The default command is ``sagemaker_program``, with the other hyperparameters as its flags.
        """
        try:
            self._refuse_to_be_a_rank()
            launcher, work = self._resolve(command)
            if self.remark and launcher.echo:
                print(f"[launchlib] {self.remark}", file=sys.stderr, flush=True)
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
        # Per host, since under mpirun one host describes them all.
        found = HostSet.detect(own)
        hosts = [attrs.evolve(host, env={"SM_CURRENT_HOST": host.name}) for host in found]
        return resources, HostSet(hosts, share=found.share)

    def _slots(self, given: int | None) -> int | None:
        if given is not None or (count := self._hyperparameters.get(_PER_HOST)) is None:
            return given
        if not str(count).isdecimal():
            raise SpecError(f"the hyperparameter {_PER_HOST} must be a whole number, not {count!r}")
        return int(count)

    def _offer_smddp(self, launcher: Launcher) -> Launcher:
        is_installed = self._container.has_smddp()
        if is_installed and self._gpus:
            return launcher.replace(backend="smddp")
        why = "needs GPUs" if is_installed else "is not installed"
        self.remark = f"SMDDP {why}, so the job runs without smddprun, on {'nccl' if self._gpus else 'gloo'}."
        return launcher

    def _env(self, launcher: Launcher) -> EnvSpec:
        """The user's settings win over the container's variables, and those over ours."""
        resources, env, is_mpi = self._resources, launcher.env, isinstance(launcher.via, Mpirun)
        ours = {
            "NCCL_DEBUG": self._distribution.nccl_debug,
            "SM_HOSTS": json.dumps(resources.hosts, separators=(",", ":")),
            "SM_NUM_GPUS": str(self._gpus),
            **self._container.folders(),
            **variables.for_network(resources.current_instance_type),
            **(variables.OPEN_MPI if is_mpi else {}),
        }
        if getattr(launcher.backend, "name", None) == "smddp":
            ours.update(variables.for_smddp(resources.current_instance_type, resources.hosts))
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
        values = self._hyperparameters
        if not (program := values.get("sagemaker_program")):
            raise SpecError("there is no command; give one, or set the hyperparameter sagemaker_program")
        words = ["bash" if str(program).endswith(".sh") else "python", str(program)]
        for name, value in sorted(values.items()):
            if not name.startswith(("sagemaker_", "_tuning_")):
                text = json.dumps(value) if isinstance(value, dict | list) else str(value)
                words += [f"--{name}" if len(name) > 1 else f"-{name}", "" if value is None else text]
        return self.launcher.replace(
            env=EnvSpec(cwd=self._container.base / "code") | self.launcher.env
        ), words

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
