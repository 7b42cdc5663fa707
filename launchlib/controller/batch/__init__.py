"""Detached jobs in Slurm's queue, whose controller is the batch script.

``entry`` and ``allotment`` run in the allocation, and the rest in a caller's controller.
"""
