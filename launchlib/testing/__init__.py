"""The pytest plugin: ``@pytest.mark.distributed``, and groups for mpi4py suites."""

from launchlib.testing.groups import MpiGroup, parametrize_mpi_groups

__all__ = ["MpiGroup", "parametrize_mpi_groups"]

pytest_plugins = ["launchlib.testing.plugin"]
