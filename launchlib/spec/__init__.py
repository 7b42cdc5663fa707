"""Frozen values that describe a launch."""
