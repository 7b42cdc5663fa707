"""The supervisor on each host. Standard library only, Python 3.8 syntax."""
