"""The HTML of launchlib's values."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib import (
    Failure,
    Finding,
    Host,
    HostReport,
    HostSet,
    Launcher,
    Report,
    Stack,
    Stacks,
)
from launchlib.display import markup

HOSTILE = '<img src=x onerror="alert(1)"></pre></table>&lt;'
OURS = {"div", "span", "pre", "table", "tr", "th", "td", "details", "summary"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self._open = "", []
        self.feed(html)
        self.close()
        assert self._open == []

    def handle_starttag(self, tag, attributes):
        assert tag in OURS
        assert dict(attributes).keys() <= {"style", "class", "open"}
        # A colour for text, or a solid one behind it, would suit only one theme.
        assert not re.search(r"(^|;)color:|background:(?!none|rgba)", dict(attributes).get("style", ""))
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"<>&\"'/;a \n", "<b>", "&lt;", "<!--", "</pre>"]), min_size=1).map("".join))
def test_any_text_comes_through_as_text(text):
    for html in (
        markup.panel(text, aside=text),
        markup.table([text], [[text]], verbatim=text),
        markup.output([(text, text)]),
        markup.details(text, text),
        markup.note(text) + markup.pre(text),
    ):
        assert Page(html).text.count(text) >= 2


def test_large_things_are_cut_and_broken_characters_replaced():
    assert "and 960 more" in markup.table(["n"], [[n] for n in range(1000)])
    assert len(markup.pre("x" * 10**6)) < 30_000
    assert markup.escape("a\udcffb") == "a?b"


def failed_job():
    launcher = Launcher("localhost", via="direct", backend=None, echo=False)
    return launcher.run(["sh", "-c", 'echo "$0"; exit 1', HOSTILE], check=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Launcher("a,b").plan(["python", "train.py", HOSTILE]),
        lambda: Report((HostReport(name="a", cwd=HOSTILE, findings=(Finding("folder", HOSTILE),)),), HOSTILE),
        lambda: Failure(reason=HOSTILE, traceback=HOSTILE),
        lambda: Stacks((Stack("worker", 0, "a", f'Thread 1:\n  File "a.py", line 1 in {HOSTILE}'),)),
        failed_job,
        lambda: failed_job().error(),
    ],
    ids=["Plan", "Report", "Failure", "Stacks", "Result", "JobFailed"],
)
def test_a_values_display_escapes_what_users_wrote(make):
    assert HOSTILE in Page(make()._repr_html_()).text


def test_hosts_are_folded_and_their_variables_values_hidden():
    hosts = HostSet.parse(["gpu[0001-5000]:8", Host("old", 4, port=2222, env={"TOKEN": "hunter2"})])
    assert Page(hosts._repr_html_()).text == (
        "5001 hosts, 40004 slots" + "hostslotsportvariables" + "gpu[0001-5000]8" + "old42222TOKEN"
    )
