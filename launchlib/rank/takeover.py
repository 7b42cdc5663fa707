"""When a rank turns into a launcher, it becomes the one worker that has its place in the job.

The launcher has by then read its own options and files, so none of that is repeated here.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from ..agent.place import SEPARATE_WORLDS, python_launcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Mapping, NoReturn, Protocol, Sequence

    class Voice(Protocol):
        """The hook."""

        def passed_on(self, env: Mapping[str, str]) -> dict[str, str]: ...
        def tell(self, text: str, warning: bool = False) -> None: ...


class Takeover:
    """``place`` has the rank's true variables, whatever a script has set since."""

    def __init__(self, hook: Voice, place: Mapping[str, str]) -> None:
        self._hook, self._place = hook, place
        self._size, self._local_size, self._hosts = (
            int(place.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
        )
        self._accelerate_wants: tuple[str, int | None] | None = None
        self.is_on = "RANK" in place  # Not for a service, nor for a function.

    @property
    def patches(self) -> dict[str, Callable[[Any], None]]:
        """What to do to each module, once it is imported."""
        return {
            "subprocess": self._patch_subprocess,
            "torch.distributed.rendezvous": self._patch_rendezvous,
            "torch.multiprocessing.spawn": self._patch_spawn,
            "torch.distributed.launcher.api": self._patch_torchrun,
            "accelerate.commands.launch": self._patch_accelerate,
            "deepspeed.launcher.runner": self._patch_deepspeed,
        }

    def import_instead_of_running(self) -> None:
        """``python -m`` runs a module without importing it, and so would pass a patch by."""
        if sys.argv[:1] == ["-m"]:
            with open("/proc/self/cmdline", errors="surrogateescape", newline="") as file:
                words = file.read().split("\0")[:-1]
            module = words[-len(sys.argv)]
            if module in ("accelerate.commands.launch", "deepspeed.launcher.runner"):
                words = [sys.executable, "-c", f"import {module} as launcher; launcher.main()", *sys.argv[1:]]
                os.execve(sys.executable, words, self._hook.passed_on(os.environ))

    def _applies(self) -> bool:
        dist: Any = sys.modules.get("torch.distributed")
        has_joined = hasattr(dist, "is_initialized") and dist.is_initialized()
        return self.is_on and not has_joined and os.environ.get(SEPARATE_WORLDS) != "1"

    def _may_stay(self, least: int, most: int) -> bool:
        """Whether there is one launcher on each of the hosts that it expects, so that it makes one world."""
        if self._local_size > 1 or os.environ.get(SEPARATE_WORLDS) == "0":
            return False
        return self._size == 1 or least <= self._hosts <= most

    def _patch_subprocess(self, module: Any) -> None:
        """Some training tools start torchrun as a child. That child alone gets the hook."""
        import functools

        plain = module.Popen.__init__

        @functools.wraps(plain)
        def start(process: Any, args: Any, *more: Any, **options: Any) -> None:
            words = args.split() if isinstance(args, str) else args if isinstance(args, (list, tuple)) else ()
            if not more and python_launcher([str(word) for word in words[:4]]) and self._applies():
                given = options.get("env")
                options["env"] = self._hook.passed_on(os.environ if given is None else given)
            plain(process, args, *more, **options)

        module.Popen.__init__ = start

    def _patch_rendezvous(self, module: Any) -> None:
        """A script's own ``WORLD_SIZE=8`` is harmless until the ranks meet."""
        handlers = getattr(module, "_rendezvous_handlers", {})
        plain: Any = handlers.get("env")

        def meet(*args: Any, **options: Any) -> Any:
            for name in ("WORLD_SIZE", "RANK") if self._applies() else ():
                if os.environ.get(name) != self._place[name]:
                    self._hook.tell(_MOVED.format(name), warning=True)
            return plain(*args, **options)

        if plain:
            handlers["env"] = meet

    def _patch_spawn(self, module: Any) -> None:
        """Such workers get their places from the program's own code, so all that can be done is to say so."""
        import functools

        plain = module.start_processes

        @functools.wraps(plain)
        def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
            if self._size > 1 and self._applies():
                self._hook.tell(_OWN_WORKERS, warning=True)
            return plain(fn, args, nprocs, *more, **options)

        # A warm start has imported the package already, and with it the plain function.
        for holder in (module, sys.modules["torch.multiprocessing"]):
            vars(holder)["start_processes"] = start_processes

    def _patch_torchrun(self, module: Any) -> None:
        plain = module.launch_agent

        def launch_agent(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
            if getattr(entrypoint, "__name__", None) == "run_script_path":  # torchrun --run-path
                entrypoint = sys.executable
            if self._applies() and isinstance(entrypoint, str):  # A function's workers are spawned.
                is_many = config.nproc_per_node * config.max_nodes > self._size
                if is_many and self._may_stay(config.min_nodes, config.max_nodes):
                    self._let_torchrun_span(config)
                else:
                    self._replace_torchrun(config, entrypoint, args)
            return plain(config, entrypoint, args, *more, **options)

        module.launch_agent = launch_agent

    def _replace_torchrun(self, config: Any, program: str, args: Sequence[Any]) -> NoReturn:
        from torch.distributed.elastic.utils.api import macros

        for field, flag in (
            ("numa_options", "--numa-binding"),
            ("virtual_local_rank", "--virtual-local-rank"),
        ):
            if getattr(config, field, None):
                self._hook.tell(
                    f"{flag} has no effect in a script; give it in via=Torchrun(...)", warning=True
                )
        if config.max_restarts:
            self._hook.tell("--max-restarts has no effect in a script; use Policy(restarts=...)")
        ranks = config.nproc_per_node * max(config.min_nodes, self._hosts)
        words = [program, *macros.substitute(list(args), self._place["LOCAL_RANK"])]
        launcher, wanted = self._accelerate_wants or ("torchrun", ranks)
        self._become(launcher, wanted, words, os.environ)

    def _let_torchrun_span(self, config: Any) -> None:
        if config.max_nodes == 1 or self._size > 1:  # Otherwise its peers are outside this job.
            address, port = self._place["MASTER_ADDR"], self._meeting_port(may_share=False)
            config.min_nodes = config.max_nodes = self._hosts
            config.rdzv_backend = "static"
            config.rdzv_endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
            config.rdzv_configs = {**config.rdzv_configs, "rank": int(self._place["GROUP_RANK"])}
        self._hook.tell(
            f"each host has one rank, so the torchrun in it starts its own {config.nproc_per_node} workers "
            f"for a world of {config.nproc_per_node * config.min_nodes} on {config.min_nodes} host(s). "
            "Give the hosts slots, and launchlib watches each worker"
        )

    def _patch_accelerate(self, module: Any) -> None:
        validate, simple = getattr(module, "_validate_launch_command", None), module.simple_launcher

        def validated(args: Any) -> Any:
            ranks = args.num_processes
            outcome = validate(args)  # type: ignore[misc]
            machines = args.num_machines or 1
            is_many = args.num_processes > self._size
            if self._applies() and not (is_many and self._may_stay(machines, machines)):
                self._accelerate_wants = "accelerate launch", args.num_processes if outcome[1] else ranks
                # Or it would log in to other hosts, or find the job's port taken.
                args.num_machines, args.machine_rank, args.main_process_port = 1, 0, _free_port()
            return outcome

        def simple_launcher(args: Any) -> None:
            if self._accelerate_wants:
                words, env = module.prepare_simple_launcher_cmd_env(args)
                self._become(*self._accelerate_wants, words, env)
            simple(args)

        if validate:
            module._validate_launch_command, module.simple_launcher = validated, simple_launcher

    def _patch_deepspeed(self, module: Any) -> None:
        plain = module.main

        def main(args: Any = None) -> Any:
            given, place = module.parse_args(args), self._place
            nodes = given.num_nodes if getattr(given, "no_ssh", False) else 1
            if not self._applies() or self._may_stay(nodes, nodes):
                return plain(args)
            for flag in ("exclude", "autotuning", "bind_cores_to_rank", "venv_script"):
                if getattr(given, flag, None):
                    sys.exit(f"launchlib takes the place of deepspeed, and cannot honour its --{flag}")
            words = [] if given.no_python else [sys.executable, "-u", *["-m"] * given.module]
            words += [given.user_script, *[f"--local_rank={place['LOCAL_RANK']}"] * (not given.no_local_rank)]
            env = dict(os.environ, CROSS_RANK=place["GROUP_RANK"], CROSS_SIZE=str(self._hosts))
            env["LOCAL_SIZE"], per_host = str(self._local_size), max(given.num_gpus, 0)
            lists = {part.partition(":")[2] for part in given.include.split("@")}
            if len(lists) > 1:
                sys.exit("launchlib takes the place of deepspeed, and needs the same --include on each host")
            if gpus := lists.pop():
                env["CUDA_VISIBLE_DEVICES"], per_host = gpus, len(gpus.split(","))
            ranks = per_host * max(given.num_nodes, self._hosts)
            self._become("deepspeed", ranks, [*words, *given.user_args], env)

        module.main = main

    def _become(
        self, launcher: str, ranks: int | None, words: Sequence[str], env: Mapping[str, str]
    ) -> NoReturn:
        is_foreseen = os.environ.get(SEPARATE_WORLDS) == "0"  # The plan has then said what it could see.
        if not is_foreseen:
            self._hook.tell(
                f"each rank started {launcher}, so launchlib took its place and the job is one world. "
                "What comes before and after it runs once per rank. "
                f"To keep separate worlds, set {SEPARATE_WORLDS}=1"
            )
        if ranks and ranks != self._size:
            text = f"{launcher} was asked for {ranks} rank(s), but the hosts decide: the job has {self._size}"
            self._hook.tell(text, warning=not is_foreseen)
        env = {**self._hook.passed_on(env), **self._place}
        if (port := self._meeting_port(may_share=True)) != self._place["MASTER_PORT"]:
            env.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")
        sys.stdout.flush()
        sys.stderr.flush()
        # Python ignores these, and a program would inherit that.
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        os.execvpe(words[0], list(words), env)

    def _meeting_port(self, may_share: bool) -> str:
        """In the store of the job's torchrun, a script's second world would find the first one's keys."""
        address, port, rank = (self._place[name] for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return port
        import datetime

        store = sys.modules["torch.distributed"].TCPStore(
            address, int(port), is_master=False, timeout=datetime.timedelta(days=1)
        )
        count = store.add(f"launchlib/launches/{rank}", 1)
        if count == 1 and may_share:
            return port
        if rank == "0":
            store.set(f"launchlib/port/{count}", str(_free_port()))
        return str(store.get(f"launchlib/port/{count}").decode())


_MOVED = (
    "a script has changed {0}, so the ranks may hang or run separate worlds. launchlib sets {0} for each "
    f"rank: leave it as it is, or set {SEPARATE_WORLDS}=1"
)
_OWN_WORKERS = (
    "each rank spawns workers of its own, so the job may run separate worlds. "
    f"Launch the workers' code itself, or set {SEPARATE_WORLDS}=1 if that is meant"
)


def _free_port() -> int:
    import socket

    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
