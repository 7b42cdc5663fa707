"""Small things that tests of whole launches share."""

import json

from launchlib import Mpirun

from . import MPIRUNS, require_mpirun

MPIS = ["openmpi4", "openmpi5", "mpich"]
ENGINES = ["direct", "torchrun", *MPIS]
REPORT = (
    "import json, os, sys; "
    "print(json.dumps(dict(env=dict(os.environ), argv=sys.argv[1:], cwd=os.getcwd(), python=sys.executable)))"
)


def engine(name, *options):
    return Mpirun(options, program=require_mpirun(name)) if name in MPIRUNS else name


def reports(result):
    """What each rank printed with REPORT."""
    return [json.loads(result.stdout(rank)) for rank in range(result.plan.world_size)]
