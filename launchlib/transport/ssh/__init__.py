"""Byte streams over SSH, through Fabric or the ssh program."""
