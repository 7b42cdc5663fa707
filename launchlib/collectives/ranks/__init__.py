"""What runs inside the ranks.

It is pickled by value, so hosts need no launchlib. It may therefore use only the standard library and names
from this package, and it imports torch, mpi4py and numpy inside functions, which the caller never runs.
"""

import sys

import cloudpickle

cloudpickle.register_pickle_by_value(sys.modules[__name__])
