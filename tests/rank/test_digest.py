"""Whether values that print alike are equal."""

import torch

from launchlib.rank.digest import digest


def test_tensors_are_compared_by_all_their_bits_wherever_they_lie():
    large, other = torch.zeros(100, 100), torch.zeros(100, 100)
    other[50, 51] = 1e-30
    assert repr(large) == repr(other)
    assert digest([large, large]) == digest([large.clone(), torch.zeros(100, 200)[:, ::2]]) != ""
    assert (
        len({digest(one) for one in (large, other, other.t(), large.int(), large.flatten(), large[:0])}) == 6
    )


def test_models_are_compared_by_their_weights():
    first, second = torch.nn.Linear(2, 2).bfloat16(), torch.nn.Linear(2, 2).bfloat16()
    assert digest(first) != digest(second)
    second.load_state_dict(first.state_dict())
    assert digest(first) == digest(second) != ""


def test_what_cannot_be_read_quickly_has_no_digest():
    circle = []
    circle.append(circle)
    odd = [circle, torch.zeros(1).expand(10**10), torch.zeros(2, device="meta"), torch.eye(2).to_sparse()]
    assert [*map(digest, odd)] == [""] * 4
