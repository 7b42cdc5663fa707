"""Launch PaddlePaddle collective jobs, static or elastic."""

from launchlib.paddle.job import role, run
from launchlib.paddle.logs import write_worker_logs
from launchlib.paddle.settings import launcher_from_environ

__all__ = ["launcher_from_environ", "role", "run", "write_worker_logs"]
