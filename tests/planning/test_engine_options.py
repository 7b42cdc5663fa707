"""Options of torchrun and mpirun are read as those programs read them."""

import random

import pytest

from launchlib import Launcher, Mpirun, SpecError, Torchrun
from launchlib.planning.engines import unechoed_ranks
from launchlib.spec.options import read_options


def flags(options, **env):
    launcher = Launcher("gpu[1-2]:2", via=Mpirun(options), env=env)
    return " ".join(launcher.plan("python fit.py").processes[0].engine)


@pytest.mark.parametrize(
    ("options", "binds", "maps"),
    [
        ("", False, False),
        ("-x DTYPE=bf16", False, False),
        ("-x NOTE=bind-to,map-by -x -np", False, False),
        ("--mca btl_note --bind-to", False, False),
        ("--bind-to numa", True, False),
        ("-bind-to=numa", True, False),
        ("--mca hwloc_base_binding_policy core", True, False),
        ("--cpu-set 0-3", True, False),
        ("--map-by socket", False, True),
        ("--map-by ppr:2:node:pe=4", True, True),
        ("--prtemca rmaps_default_mapping_policy slot:PE=2", True, True),
    ],
)
def test_our_defaults_give_way_to_the_users_choice_alone(options, binds, maps):
    assert ("--bind-to none" not in flags(options), "--map-by slot " not in flags(options) + " ") == (
        binds,
        maps,
    )


def test_a_variable_can_choose_too():
    assert "--bind-to" not in flags("", OMPI_MCA_hwloc_base_binding_policy="core")
    assert "--bind-to none" in flags("", MY_binding_policy="core")


@pytest.mark.parametrize("options", ["--max-rest 3", "--nproc_per=2", "--standal", "-t 3", "--rdzv_end a:1"])
def test_torchruns_options_are_known_when_cut_short(options):
    with pytest.raises(SpecError, match="launchlib decides torchrun's"):
        Torchrun(options)


@pytest.mark.parametrize("options", ["--shutdown-timeout 60", "--signals_to_handle=SIGUSR1"])
def test_torchruns_ways_to_stop_are_not_ignored_in_silence(options):
    with pytest.warns(RuntimeWarning, match="has no effect; use"):
        Torchrun(options)


def test_options_are_read_back_as_they_were_put_together():
    dice, texts = random.Random(0), ["a", "-n", "--bind-to", "A=-b", ""]
    for _ in range(300):
        kinds = [("-x", dice.choice(texts)), ("--mca", "p", dice.choice(texts)), ("-genv", "A=1")]
        kinds += [("-genv", "A", dice.choice(texts)), ("--oversubscribe",), ("--map-by", "slot")]
        given = dice.choices(kinds, k=dice.randrange(6))
        read = read_options([word for option in given for word in option])
        assert [(option.flag, *option.values) for option in read] == given


@pytest.mark.parametrize(
    ("options", "unechoed"),
    [
        ("", []),
        ("--local-ranks-filter=0", [1, 2, 4]),
        ("--local_ranks_filter '1, 2'", [0, 3]),
        ("--local-r 0 --local-r 2", [0, 1, 3, 4]),
        ("--local-ranks-filter= --monitor-interval 1", []),
    ],
)
def test_torchruns_filter_counts_on_each_host(options, unechoed):
    plan = Launcher("a:3,b:2", via=Torchrun(options)).plan("python fit.py --local-ranks-filter=1")
    assert sorted(rank for _, rank in unechoed_ranks(plan.processes)) == unechoed


def test_a_filter_that_torchrun_would_refuse_is_refused_at_once():
    with pytest.raises(SpecError, match="takes local ranks such as 0,1, not '0-3'"):
        Torchrun("--local-ranks-filter 0-3")
