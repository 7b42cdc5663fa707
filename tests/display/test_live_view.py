"""Jobs in a real kernel: their view, their errors, interrupts and restarts."""

import os
import re
from pathlib import Path

import pytest
from support import alive, wait_until

from launchlib import Job

HOSTILE = "<img src=x onerror=alert(1)>&amp;"
ESCAPED = "&lt;img src=x onerror=alert(1)&gt;&amp;amp;"
SLEEPER = "import os, time; print('pid', os.getpid()); time.sleep(600)"


def python(code):
    return repr(["python", "-c", code])


def rows(cell):
    found = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in cell.html.split("<tr"))
    return [row for row in found if row]


def pids(kernel, cell):
    kernel.wait_until(lambda: cell.text.count("pid") == 2)
    return [int(pid) for pid in re.findall(r"pid (\d+)", cell.text)]


def test_a_job_goes_on_updating_its_own_cell_while_others_run(kernel, tmp_path):
    gate = tmp_path / "gate"
    script = f'echo "early $RANK"; until [ -e {gate} ]; do sleep 0.02; done; echo "late $RANK"'
    cell = kernel.run(f"job = launcher.start(['sh', '-c', {script!r}])")
    wanted = [[f"{rank}", "localhost", "running", f"early {rank}"] for rank in (0, 1)]
    kernel.wait_until(lambda: rows(cell) == wanted)
    assert cell.text.startswith("Running")
    later = kernel.submit("job.wait();")
    gate.touch()
    assert kernel.finish(later).outputs == []
    assert len(cell.outputs) == 1
    assert re.match(r"Succeeded after .*: 2 ranks on localhost", cell.text)
    assert "rank 1  late 1" in cell.text


def test_a_flood_leaves_one_small_output(kernel):
    cell = kernel.run(
        "import time; began = time.monotonic()\n"
        "result = launcher.run(['seq', '1000000'])\n"
        "seconds = time.monotonic() - began"
    )
    (output,) = cell.outputs
    assert sum(map(len, output.values())) < 50_000
    assert cell.messages < 10 + 4 * float(kernel.run("seconds").text)
    assert "1,999,700 earlier lines" in cell.text
    assert cell.text.endswith(" 1000000")
    assert kernel.run("result.stdout(1).count('\\n')").text == "1000000"


def test_a_tqdm_bar_stays_one_line(kernel):
    code = """
import os, time, tqdm
for step in tqdm.trange(50, mininterval=0, miniters=1):
    while step == 25 and not os.path.exists("go"):
        time.sleep(0.02)
"""
    cell = kernel.run(f"job = launcher.start({python(code)})")
    kernel.wait_until(lambda: ["25/50" in row[-1] for row in rows(cell)] == [True, True])
    assert cell.html.count("/50 ") == 2
    kernel.run("open('go', 'w').close(); job.wait()")
    assert re.findall(r"\d+/50", cell.text) == ["50/50", "50/50"]


def test_many_ranks_share_rows(kernel):
    script = 'if [ "$RANK" != 3 ]; then sleep 600; fi'
    cell = kernel.run(f"job = launcher.replace(hosts='localhost:12').start(['sh', '-c', {script!r}])")
    wanted = [["0-2,4-11", "localhost", "running", ""], ["3", "localhost", "done", ""]]
    kernel.wait_until(lambda: rows(cell) == wanted)
    kernel.run("job.stop()")
    assert cell.text.startswith("Stopped after")


def test_metrics_are_drawn_while_the_job_runs_and_a_quiet_view_is_not_redrawn(kernel):
    code = (
        "import time; from launchlib import *\n"
        "for step in range(5000): log_metrics(step=step, loss=5000 - step)\n"
        "while not should_stop(): time.sleep(0.02)"
    )
    cell = kernel.run(f"job = launcher.start({python(code)}, name='<baseline>')")
    assert "&lt;baseline&gt;, job " in cell.html
    kernel.wait_until(lambda: [row[-1] for row in rows(cell)] == ["step=4,999  loss=1"] * 2)
    assert re.match(r"Running as of \w+ \d+, \d\d:\d\d:\d\d: 2 ranks", cell.text)
    line = [point.split(",") for point in re.search('polyline points="(.*?)"', cell.html)[1].split()]
    assert len(line) > 80 and line == sorted(line, key=lambda point: int(point[1]))  # It falls.
    messages = cell.messages
    kernel.run("import time; time.sleep(1.5)")
    assert cell.messages == messages
    kernel.run("job.request_stop(); job.wait()")
    assert (cell.text.startswith("Succeeded after"), cell.html.count("<svg")) == (True, 1)


def test_showing_a_job_gives_a_live_view_again(kernel):
    first = kernel.run(f"launcher.start({python(SLEEPER)})")
    assert [text.split()[0] for text in first.forms("text/plain")][1:] == ["<Job"]  # One view to a cell.
    again, attached = kernel.run("job = _; job"), kernel.run("Job.attach(job.id)")
    assert sorted(pids(kernel, again)) == sorted(pids(kernel, attached)) == sorted(pids(kernel, first))
    kernel.run("job.stop()")
    kernel.wait_until(lambda: all(cell.text.startswith("Stopped after") for cell in (again, attached)))
    assert kernel.run("job").text == again.text


def test_a_cell_that_is_run_again_tells_of_its_first_job(kernel):
    source = f"jobs = [launcher.start({python(SLEEPER)}) for _ in 'a']"
    first, second = kernel.run(source), kernel.run(source)
    name = re.search(r"job (\S+)</span>", first.html)[1]
    stop = re.search(r"still runs. To stop it: (.*)", second.text)[1]
    assert (stop, "still runs" in first.text) == (f"Job.attach('{name}').stop()", False)
    kernel.run(stop)
    kernel.wait_until(lambda: "still runs" not in second.text)
    kernel.run("jobs[0].stop()")


@pytest.mark.parametrize(
    ("policy", "code", "cause"),
    [
        ("stall_timeout=1", "import time; time.sleep(60)", "no rank printed anything for 1 s"),
        ("", "raise ValueError('bad shapes:\\n  x is 3')", "raised ValueError: bad shapes:\n  x is 3"),
    ],
)
def test_a_started_job_that_fails_shows_the_cause(kernel, policy, code, cause):
    cell = kernel.run(f"job = launcher.replace(policy=Policy({policy})).start({python(code)})")
    kernel.wait_until(lambda: cell.text.startswith("Failed after"))
    assert cause in cell.html.partition("<details")[0]


def test_output_is_escaped_and_loses_its_colours(kernel):
    cell = kernel.run(f"launcher.run(['printf', '\\033[31m%s\\033[0m', {HOSTILE!r}]);")
    assert cell.html.count(ESCAPED) == 2
    assert "<img" not in cell.html
    assert "\x1b" not in cell.html + cell.text


def test_a_failure_shows_the_cells_lines_and_none_of_launchlibs(kernel):
    kernel.run("import os, time\ndef f():\n    time.sleep(600) if os.environ['RANK'] == '0' else 1 / 0")
    cell = kernel.run("launcher.call(f)", check=False)
    assert re.match(r"In\[\d+\], line 1: launcher.call\(f\)\n.*JobFailed.*rank 1 on localhost", cell.error)
    assert re.search(r'File "In\[\d+\]", line 3, in f\n.*else 1 / 0', cell.error)
    assert "ipykernel_" not in cell.error
    assert "launchlib/runtime" not in cell.error
    assert cell.text.startswith("Failed after")


def test_a_launch_that_fails_leaves_only_its_error(kernel):
    cell = kernel.run("launcher.replace(env=EnvSpec(cwd='/no/such/folder')).run(['true'])", check=False)
    assert "/no/such/folder" in cell.error
    assert cell.text == cell.html == ""


def test_a_restarted_job_shows_its_attempt_and_why(kernel):
    script = 'echo "try $LAUNCHLIB_ATTEMPT"; [ "$LAUNCHLIB_ATTEMPT" = 1 ] || exit 7'
    cell = kernel.run(f"launcher.replace(policy=Policy(restarts=1)).run(['sh', '-c', {script!r}]);")
    assert re.match(r"Succeeded after .*, attempt 1\n", cell.text)
    assert "code 7" in cell.html


def test_echo_off_and_captures_get_no_view(kernel):
    assert kernel.run("launcher.replace(echo=False).run(['echo', 'hello']);").outputs == []
    assert kernel.run("%%capture captured\nlauncher.run(['echo', 'hello'])").outputs == []
    assert "[rank 1] hello" in kernel.run("print(captured.stdout)").text


def test_a_variable_asks_for_plain_output(kernel):
    kernel.run("%env LAUNCHLIB_LIVE=0")
    cell = kernel.run("launcher.run(['echo', 'hello']);")
    kernel.run("import os; del os.environ['LAUNCHLIB_LIVE']")
    chosen, *rest = sorted(filter(None, cell.text.split("\n")))
    assert chosen.startswith("[launchlib] backend none") and rest == ["[rank 0] hello", "[rank 1] hello"]


def test_the_view_says_what_was_chosen(kernel):
    assert kernel.run("launcher.run(['true']);").html.count("backend none, 2 ranks on localhost") == 1


def test_running_a_sessions_cell_again_ends_the_old_ranks(kernel):
    source = "session = launcher.session(); print(*session.execute('import os; os.getpid()'))"
    old = [int(pid) for pid in kernel.run(source).text.split()[-2:]]
    assert [alive(pid) for pid in old] == [True, True]
    kernel.run(source)
    wait_until(lambda: not any(map(alive, old)))
    kernel.run("session.close()")


def test_a_job_can_be_awaited(kernel):
    assert kernel.run("(await launcher.start(['true'])).ok").text.endswith("\nTrue")


@pytest.mark.parametrize("source", [f"launcher.run({python(SLEEPER)})", f"launcher.call(exec, {SLEEPER!r})"])
def test_an_interrupt_stops_a_blocking_job(kernel, source):
    cell = kernel.submit(source)
    ranks = pids(kernel, cell)
    kernel.manager.interrupt_kernel()
    assert re.fullmatch(r"In\[\d+\], line 1: launcher.*\n.*KeyboardInterrupt.*", kernel.finish(cell).error)
    assert not any(map(alive, ranks))
    assert cell.text.startswith("Stopped after")
    threads = "import threading; [t.name for t in threading.enumerate() if 'launchlib' in t.name]"
    assert kernel.run(threads).text == "[]"


def test_an_interrupt_spares_a_job_in_the_background(kernel):
    ranks = pids(kernel, kernel.run(f"job = launcher.start({python(SLEEPER)})"))
    cell = kernel.submit("print('waiting', flush=True); job.wait()")
    kernel.wait_until(lambda: cell.text)
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.finish(cell).error
    assert kernel.run("job.state, len(job.stacks())").text == "('running', 2)"
    assert all(map(alive, ranks))
    kernel.run("job.stop()")


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


@pytest.mark.parametrize("now", [False, True], ids=["asked to exit", "killed"])
def test_a_restart_of_the_kernel_leaves_nothing(start_kernel, tmp_path, now):
    kernel, temporary = start_kernel(tmp_path), Path(os.environ["TMPDIR"])
    folders = set(temporary.glob("launchlib-*"))
    try:
        kernel.run(
            "from launchlib import Launcher\n"
            "launcher = Launcher('localhost:2', via='direct', backend=None)\n"
            "session, cluster = launcher.session(), launcher.connect()"
        )
        ranks = pids(kernel, kernel.run(f"job = launcher.start({python(SLEEPER)})"))
        ranks += pids(kernel, kernel.submit(f"cluster.run({python(SLEEPER)})"))
        everything = descendants(kernel.manager.provisioner.pid)
        assert set(ranks) < set(everything)
        kernel.restart(now)
        wait_until(lambda: not any(map(alive, everything)))
        assert set(temporary.glob("launchlib-*")) <= folders
    finally:
        kernel.close()


def test_a_detached_job_outlives_the_kernel(start_kernel, tmp_path):
    kernel = start_kernel(tmp_path)
    try:
        kernel.run("from launchlib import *; launcher = Launcher('localhost:2', via='direct', backend=None)")
        ranks = pids(kernel, kernel.run(f"job = launcher.start({python(SLEEPER)}, detach=True)"))
        folder = kernel.run("print(job.log_dir, end='')").text
        kernel.restart(now=False)
    finally:
        kernel.close()
    with Job.attach(folder) as job:
        assert (job.state, all(map(alive, ranks))) == ("running", True)
        job.stop()
