"""Which differences are warned of, and how a report reads."""

import pickle
import platform

import attrs
import pytest

from launchlib import Finding, HostReport, Launcher, Report
from launchlib.planning.differences import with_warnings
from launchlib.spec.facts import Mpi

USUAL = HostReport(
    name="",
    logged_in=True,
    python="/venv/bin/python",
    python_version=platform.python_version(),
    torch_version="2.13.0",
    mpi=Mpi("/bin/mpirun", "openmpi", "4.1.4"),
    gpus=8,
    cwd="/work",
    shared_memory=10**10,
    clock_skew=0.01,
)


def report_on(changes, count=3, **arguments):
    """``changes`` maps a host's number to how it differs from USUAL."""
    hosts = [attrs.evolve(USUAL, name=f"gpu{n}", **changes.get(n, {})) for n in range(count)]
    request = Launcher([host.name for host in hosts], **arguments)._request("python train.py")
    return Report(tuple(with_warnings(request, hosts)), "passed")


def warned(report):
    return [(host.name, finding.topic) for host in report.hosts for finding in host.findings]


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    ("change", "topic"),
    [
        ({"python_version": "3.8.1"}, "python"),
        ({"torch_version": "2.1.0"}, "torch"),
        ({"mpi": Mpi("/bin/mpirun", "openmpi", "4.0.3")}, "mpi"),
        ({"gpus": 7}, "gpus"),
        ({"gpus": 0}, "gpus"),
        ({"shared_memory": 64 << 20}, "/dev/shm"),
        ({"clock_skew": -30.0}, "clock"),
    ],
)
def test_the_odd_host_is_warned_of_wherever_it_stands(change, topic, odd):
    report = report_on({odd: change}, via="mpirun")
    assert warned(report) == [(f"gpu{odd}", topic)]
    assert report.ok


def test_differences_that_harm_nothing_are_no_warning():
    patch = ".".join([*platform.python_version_tuple()[:2], "99"])
    assert warned(report_on({1: {"mpi": None, "python_version": patch, "clock_skew": 1.0}})) == []
    assert warned(report_on({n: {"clock_skew": 500.0} for n in range(3)})) == []


def test_a_caller_with_another_python_is_told_about_functions():
    assert "for functions" in str(report_on({0: {"python_version": "3.8.1"}}, count=1))


def test_one_odd_host_of_a_hundred_leads_a_short_table():
    lines = str(report_on({57: {"gpus": 7}}, count=100)).splitlines()
    assert lines[0] == "Ready, with warnings: gpu[0-99]"
    assert [line.split()[:2] for line in lines[3:5]] == [["gpu57", "warning"], ["gpu[0-56,58-99]", "ok"]]
    assert " 7 * " in lines[3]
    assert lines[6].startswith("* gpu57: 7 GPUs here, but 8 GPUs on gpu[0-56,58-99]. Check nvidia-smi")
    assert len(lines) == 8


def test_a_hosts_words_stay_text_in_a_notebook():
    attack = "<script>alert(1)</script>"
    host = attrs.evolve(USUAL, name=attack, cwd=attack, findings=(Finding("setup", attack, True),))
    html = Report((host,), attack)._repr_html_()
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 6


def test_a_report_is_a_value():
    report = report_on({1: {"gpus": 7}})
    assert pickle.loads(pickle.dumps(report)) == report
    assert list(report) == list(report.hosts)
    with pytest.raises(KeyError, match="gpu9"):
        report["gpu9"]


@pytest.mark.parametrize("odd", [0, 1])
def test_of_two_hosts_the_one_with_fewer_gpus_is_odd(odd):
    assert warned(report_on({odd: {"gpus": 7}}, count=2)) == [(f"gpu{odd}", "gpus")]
