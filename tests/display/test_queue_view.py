"""What is shown while a job waits in Slurm's queue."""

import time

from launchlib.display.queueview import QueueView, in_words
from launchlib.spec.slurm import Standing


def test_a_terminal_gets_a_line_only_for_news(capsys):
    soon = time.time() + 7200
    with QueueView(True) as view:
        for start in (None, None, soon, soon + 30, soon + 600):
            view.show(Standing("7", "Priority", start))
        view.show(Standing("7", nodes=("a1", "a2")))
    lines = capsys.readouterr().err.splitlines()
    assert [line.rpartition(", in ")[2] for line in lines] == [
        "[launchlib] Slurm job 7 is pending (Priority)",
        "2 h 0 min",
        "2 h 10 min",
        "[launchlib] Slurm job 7 runs on a[1-2]",
    ]


def test_what_sbatch_remarks_is_shown(capsys):
    with QueueView(True) as view:
        view.show(Standing("7", remarks="sbatch: your time limit was cut\x1b[2J"))
    assert capsys.readouterr().err.startswith("[launchlib] sbatch: your time limit was cut\n")


def test_an_estimate_that_has_passed_is_left_out():
    assert in_words(Standing("7", "Resources", 100), now=200) == "Slurm job 7 is pending (Resources)"


def test_a_cell_shows_one_line_and_an_interrupt_withdraws_the_job(lab, start_kernel, tmp_path):
    kernel = start_kernel(tmp_path)
    try:
        cell = kernel.submit(
            "from launchlib import *\n"
            "hosts = Slurm(login='login', options='--begin=now+2hours')\n"
            f"Launcher(hosts, ssh=SSH(config_file={lab.ssh.config_file!r})).connect()"
        )
        kernel.wait_until(lambda: "is pending (BeginTime), expected to start at" in cell.text)
        assert len(cell.outputs) == len(lab.jobs()) == 1
        kernel.manager.interrupt_kernel()
        assert "KeyboardInterrupt" in kernel.finish(cell).error
        assert (cell.text, lab.jobs()) == ("", [])
    finally:
        kernel.close()
