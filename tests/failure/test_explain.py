"""The text of a failed job."""

from launchlib import Failure, Stacks, failure


def test_an_engines_reason_survives_whether_it_comes_first_or_last():
    rule, advice = "-" * 74, "".join(f"general advice {number}\n" for number in range(60))
    said = f"{rule}\n\n" * 20 + f"plm_rsh_agent was not found\n{advice}no route to the store\n"
    text = failure.explain([Failure(reason="mpirun exited with code 1", tail=said)], Stacks(()))
    assert "plm_rsh_agent was not found" in text and "no route to the store" in text
    assert rule not in text and "general advice 30" not in text
