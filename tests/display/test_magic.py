"""%%ranks, in a real kernel."""

import base64
import re

import pytest

from launchlib import Launcher


@pytest.fixture(scope="module", autouse=True)
def _session(kernel):
    kernel.run("session = launcher.replace(hosts='localhost:3').session()")
    kernel.run("%%ranks\nimport os, sys, time\nrank = int(os.environ['RANK'])")


def test_equal_output_and_equal_values_are_shown_once(kernel):
    cell = kernel.run("%%ranks\nprint('one\\ntwo')\nprint('careful', file=sys.stderr)\nrank == 1")
    assert cell.forms("text/plain") == [
        "ranks 0-2  one\n           two\nranks 0-2  careful",
        "ranks 0,2  False\nrank 1     True",
    ]


def test_values_that_only_look_alike_are_not_called_equal(kernel):
    cell = kernel.run("%%ranks\nimport numpy\nbig = numpy.zeros(5000); big[2500] = rank == 1\n{'w': big}")
    assert cell.text.startswith("ranks 0-2  (NOT EQUAL, though they look alike: ranks 0,2 | rank 1)\n")
    assert kernel.run("%%ranks\nbig[2500] = 0\n{'w': big}").text.startswith("ranks 0-2  {'w': array")
    assert "could not be compared" in kernel.run("%%ranks\nsys.stdin").text


def test_a_cells_metrics_are_drawn(kernel):
    cell = kernel.run("%%ranks\nimport launchlib\nfor n in range(9): launchlib.log_metrics(loss=n + rank)")
    assert (cell.text, cell.html.count("<svg")) == ("loss=8", 1)


def test_a_cell_with_nothing_to_show_shows_nothing(kernel):
    for source in ("x = 1", "None", "rank;", "# a comment"):
        assert kernel.run(f"%%ranks\n{source}").outputs == []


def test_some_ranks_with_push_and_pull(kernel):
    kernel.run("scale, double = 10, lambda x: 2 * x")
    cell = kernel.run("%%ranks 0, 2 --push scale,double --pull y  # why\ny = double(scale * rank)\nrank")
    assert cell.text == "rank 0  0\nrank 2  2"
    assert kernel.run("y").text == "[0, 40]"
    assert kernel.run("%%ranks 1-2\n'y' in globals()").text == "rank 1  False\nrank 2  True"


def test_output_shows_while_the_cell_runs_and_an_interrupt_keeps_the_session(kernel):
    cell = kernel.submit("%%ranks\nprint('busy')\nwhile True: time.sleep(0.05)")
    kernel.wait_until(lambda: cell.text == "ranks 0-2  busy")
    kernel.manager.interrupt_kernel()
    assert re.fullmatch(".*KeyboardInterrupt.*", kernel.finish(cell).error)
    kernel.wait_until(lambda: kernel.run("session.is_usable").text == "True")
    assert kernel.run("%%ranks 2\nrank").text == "rank 2  2"


def test_an_error_quotes_the_cell_by_its_number_and_line(kernel):
    cell = kernel.run("%%ranks\nprint('before')\n1 / (rank - 1)", check=False)
    assert cell.text == "ranks 0-2  before"
    assert re.search(r'(?s)rank 1 on .*File "In\[\d+\]", line 3.*1 / \(rank - 1\).*still usable', cell.error)
    assert "run_cell_magic" not in cell.error


def test_floods_and_bars_stay_small(kernel):
    cell = kernel.run(
        "%%ranks\nfrom tqdm import trange\n"
        "for n in trange(20_000, mininterval=0.001): print(rank, n)\n'x' * 10**6"
    )
    assert len(cell.html) < 100_000
    assert all(f" {rank} 19999" in cell.text for rank in range(3))
    assert set(re.findall(r"(\d+)/20000", cell.text)) == {"20000"}
    assert "earlier lines" in cell.text


def test_text_is_escaped_and_rich_values_stay_rich(kernel):
    assert "<script>" not in kernel.run("%%ranks\nprint('<script>')\n'<script>'").html
    cell = kernel.run("%%ranks\nclass Rich:\n    _repr_html_ = lambda self: '<b>bold</b>'\nRich()")
    assert cell.html.count("<b>bold</b>") == 1
    assert "ranks 0-2" in cell.html


@pytest.mark.parametrize("ending", ["plt.show()", "plt.gcf()"])
def test_a_figure_comes_back_once(kernel, ending):
    cell = kernel.run(f"%%ranks 1\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\n{ending}")
    (image,) = cell.forms("image/png")
    assert base64.b64decode(image).startswith(b"\x89PNG")
    assert "rank 1" in cell.text


def test_a_figure_stays_with_the_cell_that_failed(kernel):
    cell = kernel.run("%%ranks 1\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]); typo", check=False)
    assert ("NameError" in cell.error, len(cell.forms("image/png"))) == (True, 1)
    assert kernel.run("%%ranks\npass").outputs == []


def test_a_sessions_call_prints_into_its_own_cell(kernel):
    cell = kernel.run("session.call(print, '\\r1%\\r2%');")
    assert sorted(cell.text.split("\n")) == [f"rank {rank}  2%" for rank in range(3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3", "ranks from 0 to 2"),
        ("2-1", "ranks from 0 to 2"),
        ("first", "ranks from 0 to 2"),
        ("--pish x", "The form is: %%ranks"),
        ("--push a.b", "not a list of variables"),
        ("--push absent", "no such variable"),
        ("--pull absent", "'absent' is not defined"),
        ("--session launcher", "not a session"),
    ],
)
def test_a_wrong_first_line_is_explained(kernel, line, message):
    assert message in kernel.run(f"%%ranks {line}\npass", check=False).error


def test_the_session_is_named_only_when_there_is_a_choice(kernel):
    kernel.run("alias, other = session, launcher.session()")
    assert "several sessions" in kernel.run("%%ranks\n1", check=False).error
    assert kernel.run("%%ranks --session other\n1").text == "ranks 0-1  1"
    kernel.run("other.close()")
    assert kernel.run("%%ranks\n1").text == "ranks 0-2  1"
    kernel.run("kept = [session]; del session, alias, other")
    assert "needs a session" in kernel.run("%%ranks\n1", check=False).error
    kernel.run("session = kept[0]")


def test_outside_a_notebook_show_prints(capsys):
    with Launcher("localhost:2", via="direct", backend=None).session() as session:
        session.show("import os; print('same'); int(os.environ['RANK'])")
    assert capsys.readouterr().out == "ranks 0-1  same\nrank 0  0\nrank 1  1\n"


def test_a_breakpoint_and_an_exception_open_the_prompt_in_the_cell(kernel):
    kernel.run("debugged = launcher.session()")
    cell = kernel.submit("%%ranks 1 -s debugged\nx = 1\nbreakpoint()\n{}[x]")
    assert [kernel.type("x = 'label'"), kernel.type("c")] == ["[rank 1] (Pdb) "] * 2
    assert "KeyError: 'label'" in kernel.finish(cell).error
    cell = kernel.submit("debugged.debug(); debugged.close(); del debugged")
    assert kernel.type("q") == "[rank 1] (Pdb) "
    assert "-> {}[x]" in kernel.finish(cell).text


def test_a_cell_that_hangs_says_why(kernel):
    """The ranks' clocks jump by a minute. The short ``group_timeout`` only has launchlib ask sooner."""
    kernel.run("""
hung = launcher.replace(backend="gloo", policy=Policy(grace=0, group_timeout=8)).session()
hung.execute("import time, torch.distributed as dist; time.time_ns = lambda f=time.time_ns: f() + 61 * 10**9")
""")
    cell = kernel.submit("%%ranks -s hung\ntime.sleep(600) if dist.get_rank() else dist.barrier()")
    kernel.wait_until(lambda: "rank 1 on localhost has not entered barrier" in cell.html)
    assert not cell.is_done
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    kernel.run("hung.close(); del hung")
