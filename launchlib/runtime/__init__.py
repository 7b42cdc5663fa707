"""Runs plans. The handles here live in the caller; `controller` is a process of its own."""
