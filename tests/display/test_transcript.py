"""What a notebook keeps of a job's output."""

import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from launchlib.display.transcript import MOST_LINES, Transcript, tail


def written(*pieces):
    transcript = Transcript()
    for piece in pieces:
        transcript.write("rank 0", "stdout", piece)
    return transcript


def texts(*pieces):
    transcript = written(*pieces)
    transcript.finish()
    return [text for _, text in transcript.finished()]


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (b"a\n\nb", ["a", "", "b"]),
        (b"a\r\nb\r\n", ["a", "b"]),
        (b"\r1%\r2%\r", ["2%"]),
        (b"\r1%\r  \r", []),
        (b"\xff bad \xe2\x82", ["\ufffd bad \ufffd"]),
        (b"\x1b[Aabove the top", ["above the top"]),
    ],
)
def test_lines_are_as_a_terminal_leaves_them(data, wanted):
    assert texts(data) == wanted


def test_each_rank_and_stream_has_a_line_of_its_own():
    transcript = written(b"done\n\r1%")
    transcript.write("rank 1", "stdout", b"\r7%")
    transcript.write("rank 0", "stderr", b"warning\n")
    transcript.write("rank 0", "stdout", b"\r2%")
    assert transcript.finished() == [("rank 0", "done"), ("rank 0", "warning")]
    assert transcript.unfinished() == [("rank 0", "2%"), ("rank 1", "7%")]
    assert transcript.latest() == {"rank 0": "2%", "rank 1": "7%"}


def test_nested_tqdm_bars_stay_a_line_each():
    screen = io.StringIO(newline="")
    options = {"file": screen, "mininterval": 0, "bar_format": "{desc} {n}/{total}"}
    for _ in tqdm(range(3), "epoch", **options):
        for _ in tqdm(range(5), "step", leave=False, **options):
            midway = screen.getvalue()
    assert written(midway.encode()).unfinished() == [("rank 0", "epoch 2/3"), ("rank 0", "step 4/5")]
    for half_drawn in (midway, midway + "\n"):
        assert written(half_drawn.encode()).finished() == []
        assert written(half_drawn.encode()).latest() == {"rank 0": "epoch 2/3"}
    assert texts(screen.getvalue().encode()) == ["epoch 3/3"]


WORDS = [b"a", b"b", b" ", b"\n", b"\r", b"\x1b[A", b"\xe2\x82\xac", b"\xff"]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=20).map(b"".join))
def test_where_the_output_is_cut_changes_nothing(data):
    assert texts(*(bytes([byte]) for byte in data)) == texts(data)


@pytest.mark.parametrize("size", [100, 1000, 10**6])
def test_a_flood_is_counted_and_its_end_is_kept(size):
    data = b"".join(b"%d\n" % number for number in range(5000))
    transcript = written(*(data[start : start + size] for start in range(0, len(data), size)))
    assert transcript.forgotten == 5000 - MOST_LINES
    assert [text for _, text in transcript.finished()] == list(map(str, range(5000 - MOST_LINES, 5000)))


@pytest.mark.parametrize("piece", [b"x" * 50_000, b"\r1%" * 17_000, (b"x" * 999 + b"\n") * 50], ids=len)
def test_10_mb_take_little_memory(piece):
    tracemalloc.start()
    kept = texts(*[piece] * 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept
    assert peak < 1_000_000


def test_a_tail_fits_its_limits_and_is_never_empty():
    lines = [("", text) for text in ("one", "two", "three")]
    assert tail(lines, 2) == tail(lines, 9, 8) == lines[1:]
    assert tail(lines, 9, 2) == [("", "th\N{HORIZONTAL ELLIPSIS}")]
