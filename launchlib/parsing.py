"""launchlib's readers of commands and files, for launchers that are built on it."""

from __future__ import annotations

import attrs

from launchlib.errors import SpecError
from launchlib.spec.command import locate_training
from launchlib.spec.detect import SageMakerResources, read_sagemaker
from launchlib.spec.hostfiles import read_dgl
from launchlib.spec.launchers import launcher_in
from launchlib.spec.programs import wrapped_python_call
from launchlib.spec.shell import scan
from launchlib.spec.textfile import read_text

__all__ = [
    "Interpreter",
    "SageMakerResources",
    "locate_interpreter",
    "read_dgl",
    "read_sagemaker",
    "read_text",
]


@attrs.frozen
class Interpreter:
    """Where shell text names its Python: from the index ``start`` up to ``end``.

    ``has_options`` says whether that has options of its own, such as ``-u`` or ``-c``.
    """

    start: int
    end: int
    has_options: bool


def locate_interpreter(text: str) -> Interpreter:
    """Find the Python of the training command in the shell ``text``, even behind a wrapper such as numactl.

    Returns an ``Interpreter``. Raises SpecError if there is none, or if the text already names a launcher.
    """
    training = locate_training(text)
    if found := launcher_in(training.words):
        raise SpecError(f"the command already starts {found[0]}; pass only what that would run")
    call = wrapped_python_call(training.words)
    if call and call.interpreter:
        for token in scan(text).tokens:
            if token.start >= training.start and token.text in training.words and "=" not in token.text:
                alone = wrapped_python_call([token.text, "-m", "module"])
                if alone and alone.interpreter:
                    return Interpreter(token.start, token.end, bool(call.options) or call.kind == "code")
    raise SpecError("the command starts no Python; write it as 'python3 train.py ...'")
