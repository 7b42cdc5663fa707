"""The pytest plugin: ``@pytest.mark.distributed``, and groups for mpi4py suites.

PYTEST_DONT_REWRITE: it is imported before pytest asks for it, and holds no assert.
"""

from launchlib.testing.groups import MpiGroup, mpi_group, parametrize_mpi_groups

__all__ = ["MpiGroup", "mpi_group", "parametrize_mpi_groups"]

pytest_plugins = ["launchlib.testing.plugin"]
