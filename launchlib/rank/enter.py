"""Runs one of this package's modules under an interpreter that has never heard of it.

Usage: python enter.py MODULE [ARGUMENT...]
"""

import os
import sys

if __name__ == "__main__":
    _here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry or ".") != _here]
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    __import__("_launchlib")
    del sys.path[0]
    __import__(f"_launchlib.rank.{sys.argv[1]}", fromlist=["main"]).main(sys.argv[2:])
