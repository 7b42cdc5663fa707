"""What type checkers are told about ``replace``."""

import typing

from launchlib import Launcher
from launchlib.client.changes import Changes


def test_replace_is_typed_as_the_constructor_is():
    assert {**typing.get_type_hints(Changes), "return": type(None)} == typing.get_type_hints(
        Launcher.__init__
    )
