"""Installing launchlib changes nothing for a suite that does not ask for it."""

import os

import pytest

OWN_NAMES = """
    import pytest

    @pytest.fixture
    def mpi_group(request):
        return request.param

    @pytest.mark.parametrize("mpi_group", ["mine"], indirect=True)
    def test_own_fixture(mpi_group):
        assert mpi_group == "mine"

    @pytest.mark.parametrize("mpi_group", [3], indirect=True)
    def test_own_size(mpi_group, pytestconfig):
        assert not pytestconfig.pluginmanager.has_plugin("launchlib-rank")
"""
OWN_PARAMETERS = """
    import pytest

    @pytest.mark.parametrize(("mpi_group", "rank", "world_size"), ["abc"])
    def test_own_parameters(mpi_group, rank, world_size):
        assert mpi_group + rank + world_size == "abc"
"""
IS_ON = """
    def test_it(request):
        assert request.config.getoption("launchlib_timeout", None) == {timeout}
        assert bool(request.session._fixturemanager.getfixturedefs("mpi_group", request.node)) is {is_on}
"""


@pytest.mark.parametrize("env", [{}, {"PMI_SIZE": "2"}], ids=["alone", "as under mpirun"])
def test_a_suite_keeps_its_own_fixtures_and_parameters(run_suite, env):
    ran = run_suite(OWN_NAMES, "-Werror", env={**os.environ, **env}, test_other=OWN_PARAMETERS)
    assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 3)


def test_a_suite_keeps_its_own_marker(run_suite):
    suite = """
        import os, pytest

        @pytest.mark.distributed
        def test_bare():
            assert "RANK" not in os.environ

        @pytest.mark.distributed("nccl", gpus=2)
        def test_other_arguments():
            assert "RANK" not in os.environ

        @pytest.mark.distributed(world_size=1)
        def test_launchlibs_argument():
            assert os.environ["WORLD_SIZE"] == "1"

        @pytest.mark.distributed
        def test_launchlibs_fixture(world_size):
            assert world_size == 2
    """
    own = "markers=distributed: needs several GPUs"
    ran = run_suite(suite, "-o", own, "--launchlib-options=--backend none --via direct")
    assert list(ran.outcomes.values()) == ["passed"] * 4


@pytest.mark.parametrize("name", ["launchlib", "launchlib.testing"])
@pytest.mark.parametrize(("flag", "autoload"), [("no:", True), ("", True), ("", False)])
def test_either_name_turns_the_plugin_off_and_on(run_suite, name, flag, autoload):
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "" if autoload else "1"}
    suite = IS_ON.format(timeout=None if flag else 120, is_on=not flag)
    assert run_suite(suite, "-Werror", "-p", flag + name, env=env).outcomes == {"test_it": "passed"}
