"""The agent, which speaks for one host. Standard library only, Python 3.8 syntax."""
