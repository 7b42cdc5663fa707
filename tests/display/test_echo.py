"""The terminal echo, fed with events directly."""

import contextlib
import io
import os
import re
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_until

from launchlib import Notice, Output
from launchlib.display.echo import Echo, Silence


def output(data, rank=0, stream="stdout", role="worker", attempt=0):
    return Output(attempt, "node0", role, rank, stream, data)


def echoed(*events):
    """What stdout gets. None stands for a pause long enough to release unfinished lines."""
    echo = Echo()
    with contextlib.redirect_stdout(io.StringIO(newline="")) as shown:
        for event in events:
            if event is None:
                for source in echo._sources.values():
                    source.since -= 60
                echo.tick()
            else:
                echo.show(event)
        echo.close()
    return shown.getvalue()


def test_labels_name_the_rank_the_role_or_the_host(capsys):
    echo = Echo()
    for event in (
        output(b"a\n\nb\n", rank=3),
        output(b"c\n", role="server"),
        output(b"d\n", rank=None),
        output(b"e\n", stream="stderr"),
        Notice("restarting"),
    ):
        echo.show(event)
    assert capsys.readouterr() == (
        "[rank 3] a\n[rank 3] \n[rank 3] b\n[server 0] c\n[node0] d\n",
        "[rank 0] e\n[launchlib] restarting\n",
    )


@pytest.mark.parametrize(
    ("events", "wanted"),
    [
        ([output(b"no newline")], "[rank 0] no newline\n"),
        ([output(b"\xff\xfe bad\n")], "[rank 0] \ufffd\ufffd bad\n"),
        ([output(b"\xe2\x82"), None, output(b"\xac\n")], "[rank 0] \N{EURO SIGN}\n"),
        ([output(b"cut \xe2\x82")], "[rank 0] cut \ufffd\n"),
        ([output(b"a\r"), output(b"\nb\r\n")], "[rank 0] a\r\n[rank 0] b\r\n"),
        ([output(b"\r1%"), None, output(b"\r2%\n")], "\r[rank 0] 1%\r[rank 0] 2%\n"),
        ([output(b"\r1%"), output(b"\r2%", 1), None], "\r[rank 0] 1%\r[rank 1] 2%\n"),
        ([output(b"text"), None, output(b"\r2%", 1)], "[rank 0] text\n\r[rank 1] 2%\n"),
        ([output(b"a"), output(b"b\n", 1), output(b"c\n")], "[rank 1] b\n[rank 0] ac\n"),
        ([output(b"a"), None, output(b"b\n", 1), output(b"\n")], "[rank 0] a\n[rank 1] b\n"),
        ([output(b"a"), None, output(b"b\n", attempt=1)], "[rank 0] a\n[rank 0] b\n"),
    ],
)
def test_awkward_pieces(events, wanted):
    assert echoed(*events) == wanted


PIECES = st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r", b"\xe2\x82\xac", b"\xff", b"\xe2"]), max_size=8)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(PIECES.map(b"".join), max_size=6))
def test_where_one_ranks_output_is_cut_changes_nothing(pieces):
    whole = b"".join(pieces)
    cuts = [[whole], pieces, [bytes([byte]) for byte in whole]]
    # A label that a return overwrites at once is never seen.
    (shown,) = {re.sub(r"(?m)^\[rank 0\] (?=\r[^\n])", "", echoed(*map(output, cut))) for cut in cuts}
    assert shown.replace("[rank 0] ", "").removesuffix("\n") == whole.decode(errors="replace").removesuffix(
        "\n"
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.none() | st.tuples(st.integers(0, 2), st.text("xy\n\r", max_size=6)), max_size=12))
def test_every_character_is_shown_once_behind_its_own_ranks_label(steps):
    shown = echoed(*(step and output(step[1].encode(), step[0]) for step in steps))
    assert shown == "" or shown.endswith("\n")
    seen = dict.fromkeys(range(3), "")
    for line in filter(None, shown.splitlines()):
        assert line.startswith("[rank ")
        seen[int(line[6])] += line[9:]
    for rank, text in seen.items():
        assert text == "".join("".join(step[1] for step in steps if step and step[0] == rank).split())


def test_an_unfinished_line_appears_by_itself(capsys):
    echo = Echo()
    echo.show(output(b"loading"))
    assert capsys.readouterr().out == ""
    assert wait_until(lambda: echo.tick() or capsys.readouterr().out) == "[rank 0] loading"


class Counter:
    characters = writes = 0

    def write(self, text):
        self.characters += len(text)
        self.writes += 1

    def flush(self):
        pass


def test_a_10_mb_line_passes_in_little_memory():
    echo, piece = Echo(), output(b"x" * 50_000)
    with contextlib.redirect_stdout(Counter()) as counter:
        tracemalloc.start()
        for _ in range(200):
            echo.show(piece)
        echo.close()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert counter.characters == len("[rank 0] \n") + 10_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize("line", [b"text\n", b"text\r\n", b"\r10%"])
def test_the_python_work_for_a_piece_does_not_grow_with_its_lines(line):
    def count_steps(data):
        echo, steps, earlier = Echo(), [], sys.gettrace()

        def trace(*step):
            steps.append(None)
            return trace

        with contextlib.redirect_stdout(Counter()):
            sys.settrace(trace)
            echo.show(output(data))
            echo.close()
            sys.settrace(earlier)
        return len(steps)

    assert count_steps(line * 5000) < 2 * count_steps(line * 2)  # A garbage collection may add a few.


def test_streams_that_share_a_file_do_not_share_a_line(tmp_path):
    path, echo = tmp_path / "both", Echo()
    with (
        path.open("a") as out,
        path.open("a") as err,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        echo.show(output(b"open"))
        wait_until(lambda: echo.tick() or path.read_text())
        echo.show(output(b"warning\n", 1, "stderr"))
    assert path.read_text() == "[rank 0] open\n[rank 1] warning\n"


def test_an_ascii_stdout_gets_replacements():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        Echo().show(output("5 \N{EURO SIGN}\n".encode()))
    assert out.buffer.getvalue() == b"[rank 0] 5 ?\n"


def closed_file():
    file = io.StringIO()
    file.close()
    return file


def broken_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    return io.TextIOWrapper(io.FileIO(write_end, "w"))


@pytest.mark.parametrize("make", [closed_file, broken_pipe])
def test_a_stdout_that_refuses_gives_one_warning_and_stderr_goes_on(capsys, make):
    echo = Echo()
    with (
        contextlib.closing(make()) as file,
        contextlib.redirect_stdout(file),
        pytest.warns(RuntimeWarning, match="cannot write to stdout") as warned,
    ):
        for stream in ("stdout", "stdout", "stderr"):
            echo.show(output(b"text\n", stream=stream))
    assert len(warned) == 1
    assert capsys.readouterr().err == "[rank 0] text\n"


def test_a_process_with_no_stdout_still_shows_stderr(capsys):
    with contextlib.redirect_stdout(None):
        for stream in ("stdout", "stderr"):
            Echo().show(output(b"text\n", stream=stream))
    assert capsys.readouterr() == ("", "[rank 0] text\n")


def test_without_echo_only_warnings_get_through(capsys):
    with pytest.warns(RuntimeWarning, match="disk is full") as warned:
        for event in (output(b"text\n"), Notice("restarting"), Notice("disk is full", warning=True)):
            Silence().show(event)
    assert len(warned) == 1
    assert capsys.readouterr() == ("", "")
