"""Launch DistDGL: graph servers and trainers, on the hosts of an ``ip_config`` file."""

from launchlib.dgl.compat import (
    construct_dgl_client_env_vars,
    construct_dgl_server_env_vars,
    submit_jobs,
    wrap_cmd_with_local_envvars,
    wrap_udf_in_torch_dist_launcher,
)
from launchlib.dgl.job import DistDGL

__all__ = [
    "DistDGL",
    "construct_dgl_client_env_vars",
    "construct_dgl_server_env_vars",
    "submit_jobs",
    "wrap_cmd_with_local_envvars",
    "wrap_udf_in_torch_dist_launcher",
]
