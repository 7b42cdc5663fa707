"""What mpirun would take for granted of the other hosts: its own shell, paths and files."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Sequence

# mpirun would hand the launch to a scheduler that it recognises, past the agents.
SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "LOADL_", "COBALT_")
# Open MPI 5 passes --allow-run-as-root on to its daemons only if the first host's user is root too.
DAEMON_VARIABLES = {"PRTE_ALLOW_RUN_AS_ROOT": "1", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# These are meant for mpirun and its daemons, and not for the ranks.
ENGINE_VARIABLES = (
    *("LAUNCHLIB_STANDIN", "TMPDIR", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"),
    *DAEMON_VARIABLES,
)
SHARED_MEMORY_VARIABLES = tuple(
    f"OMPI_MCA_{component}_backing_directory" for component in ("btl_vader", "btl_sm", "osc_sm", "osc_rdma")
)
_SSH_FLAGS_WITH_A_VALUE = {f"-{letter}" for letter in "BbcDEeFIiJLlmOoPpQRSWw"}


def is_hydra(option: Sequence[str]) -> bool:
    """By the option that names its ssh."""
    return option[0] == "-launcher-exec"


def remote_shell(option: Sequence[str], script: str) -> list[str]:
    """Have mpirun take ``script`` for ssh. Open MPI's daemons each insist that its first word exists."""
    return [*option, script if is_hydra(option) else f"/bin/sh {script}"]


def read_remote_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The address and the daemon's words, from what mpirun hands to ssh.

    Open MPI leads up to the daemon with steps for its own user's login shell, which set its own paths.
    """
    import shlex

    while arguments[0].startswith("-"):  # The user's options for ssh, as in plm_rsh_args.
        arguments = arguments[2 if arguments[0] in _SSH_FLAGS_WITH_A_VALUE else 1 :]
    address, *words = arguments
    if words[0] == "(":  # For a shell that it does not know: ( test ! -r ./.profile || . ./.profile; ... )
        words = words[words.index("./.profile;") + 1 : -1]
    program = shlex.split(words[0].rpartition(";")[2])
    options = [word[1:-1] if len(word) > 1 and word[0] == word[-1] == '"' else word for word in words[1:]]
    # A daemon that detached itself would end unseen.
    return address, [*program, *(word for word in options if word != "--daemonize")]


def own_daemon(words: Sequence[str], mpirun: str) -> list[str]:
    """The daemon beside this host's mpirun, which need not lie where the first host's does."""
    own = os.path.join(os.path.dirname(os.path.realpath(mpirun)), os.path.basename(words[0]))
    return [own if os.access(own, os.X_OK) else words[0], *words[1:]]


def with_mpich_alias(env: dict[str, str], folder: str) -> dict[str, str]:
    """Debian gives MPICH's library a name of its own, and mpi4py's wheel asks for the standard one."""
    library = env.get("MPI4PY_LIBMPI", "")
    if os.path.basename(library) != "libmpich.so.12":
        return env
    os.mkdir(folder)
    os.symlink(library, os.path.join(folder, "libmpi.so.12"))
    return {**env, "LD_LIBRARY_PATH": ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), folder]))}
