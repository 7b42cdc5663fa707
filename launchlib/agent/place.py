"""The variables that tell a rank where it stands in its job, and the programs that would overrule them."""

PLACE = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE"),
)
#: 1 leaves every launcher alone. 0 has the hook take one over even where it could have stayed.
SEPARATE_WORLDS = "LAUNCHLIB_SEPARATE_WORLDS"

_MODULES = ("torch.distributed.run", "torch.distributed.launch")


def python_launcher(words: "list[str]") -> "str | None":
    """The launcher written in Python that a process's first words start."""
    names = [word.rpartition("/")[2] for word in words]
    if names and names[0].startswith("python"):
        names = [name for name in names[1:] if name not in ("-u", "-m")]
    for name in (*names[:1], " ".join(names[:2])):
        if name in ("torchrun", "deepspeed", "accelerate launch", *_MODULES):
            return name
    return None


#: Names the folder whose .pth files lead from a shared uv environment to one job's copy of the project.
PROJECT_HOOKS = "LAUNCHLIB_PROJECT_HOOKS"
#: In a container: the host's network namespace, then the devices that the host has mounted.
OUTSIDE = "LAUNCHLIB_OUTSIDE"
