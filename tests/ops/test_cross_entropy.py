"""The head's loss in chunks, against torch's on all the logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal.ops import IGNORED, linear_cross_entropy
from tests.closeness import assert_tensors_equal

TOKENS, CLASSES = 1300, 301
PRECISIONS = {torch.float64: 1e-12, torch.float32: 2e-6, torch.bfloat16: 1e-2, torch.float16: 2e-3}


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        sizes = [t.numel() for t in tree_leaves(out) if isinstance(t, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return out


def results(loss, inputs, factor=1 / TOKENS):
    return dict(enumerate([loss, *torch.autograd.grad(loss * factor, inputs)]))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_loss_is_right_and_never_holds_all_logits(dtype, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "0")
    targets = torch.randint(CLASSES, (TOKENS,)).masked_fill(torch.rand(TOKENS) < 0.2, IGNORED)
    exact = [torch.randn(shape).double() / 2 for shape in ((TOKENS, 8), (CLASSES, 8), (CLASSES,))]
    exact = [tensor.requires_grad_() for tensor in exact]
    x, weight, bias = inputs = [t.to(torch.promote_types(dtype, torch.float32)) for t in exact]
    # A loss scale, without which fp16 has no room for these gradients.
    factor = 16.0 if dtype == torch.float16 else 1 / TOKENS
    with Largest() as largest:
        with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):
            loss = linear_cross_entropy(x, weight, targets, bias)
        actual = results(loss, inputs, factor)
    expected = results(F.cross_entropy(F.linear(*exact), targets, reduction="sum"), exact, factor)
    assert_tensors_equal(actual, expected, PRECISIONS[dtype])
    assert largest.elements < TOKENS * CLASSES / 2


def test_unlikely_classes_keep_their_gradient_in_fp16_through_the_loss_scale():
    x, weight = torch.ones(1, 1), torch.tensor([[0.0], [-20.0]], requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        (linear_cross_entropy(x, weight, torch.tensor([0])) * 2**15).backward()
    assert weight.grad[1].item() == pytest.approx(2**15 * math.exp(-20), rel=1e-2)


@pytest.mark.parametrize("target", [-1, 5])
def test_target_outside_the_classes_is_refused_in_any_precision(target):
    with pytest.raises(IndexError):
        linear_cross_entropy(*torch.randn(2, 5, 3).double(), torch.tensor([1, target, 0, 0, 0]))
