import math

import pytest

from launchlib import Policy, SpecError


@pytest.mark.parametrize("value", [0, -1, True, "5", math.nan, math.inf, 1e300])
def test_a_group_timeout_that_torch_cannot_take_is_refused(value):
    with pytest.raises(SpecError, match=r"Policy\.group_timeout"):
        Policy(group_timeout=value)
