"""The manual's examples on hosts with stand-in GPUs. It takes minutes, so it runs only when named."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.watchdog(900)
def test_every_page(backend_on_cards):
    pages = Path(__file__).parents[1] / "project/test_docs.py"
    subprocess.run([sys.executable, "-m", "pytest", f"{pages}::test_examples_run"], check=True)
