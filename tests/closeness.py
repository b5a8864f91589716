"""What "equal within a tolerance" means for tensors, some of which are zero."""

import math

import torch


def assert_tensors_equal(actual, expected, tolerance=1e-8):
    """For dicts of tensors: each differs by its own norm's share, plus a trace of the whole's."""
    assert actual.keys() == expected.keys()
    present = [tensor for tensor in expected.values() if tensor is not None]
    floor = tolerance * 1e-4 * math.hypot(*(float(_norm(tensor)) for tensor in present))
    for name, wanted in expected.items():
        if wanted is None:
            assert actual[name] is None, name
            continue
        assert actual[name].shape == wanted.shape, name
        assert _norm(actual[name] - wanted) <= tolerance * _norm(wanted) + floor, name


def _norm(tensor):
    return torch.linalg.vector_norm(tensor.detach().abs().double())
