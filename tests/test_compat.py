"""What Shoal assumes of torch's private names, and that importing it leaves torch alone."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from shoal import compat


def test_slots_hold_a_modules_own_tensors():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert compat.parameter_slots(norm) == dict(norm.named_parameters())
    assert compat.buffer_slots(norm) == dict(norm.named_buffers())
    assert [compat.is_saved(norm, name) for name in ("running_mean", "cache")] == [True, False]
    with compat.swap_parameters(norm, bias=torch.full((2,), 3.0)):
        assert norm(torch.zeros(2, 2)).tolist() == [[3, 3]] * 2
    assert isinstance(norm.bias, nn.Parameter)


def test_views_and_changes_in_place_are_told():
    x = torch.zeros(4)
    assert compat.base_of(x[1:]) is x is compat.base_of(x)
    before = compat.version_of(x)
    compat.scale_all([x[1:].add_(2)], torch.tensor(0.5))
    assert x.tolist() == [0, 1, 1, 1]
    assert compat.version_of(x) > before


def test_hooks_are_counted_and_survive_a_swap():
    x, events = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: compat.after_backward(lambda: events.append(x.grad.item())))
    assert compat.hook_counts(x) == (1, 0)
    torch.utils.swap_tensors(x, torch.full((1,), 2.0, requires_grad=True))
    compat.keep_hooks(x)
    x.square().backward()
    assert events == [4]


def test_operators_and_the_planners_names_exist():
    from shoal.compat import tracing

    forward, backward = (each.default for each in compat.flash_operators())
    assert "window_size_left" in tracing.argument_names(forward)
    assert "logsumexp" in tracing.argument_names(backward)
    assert callable(getattr(*tracing.FSDP_DEVICE))
    assert not tracing.is_torch_faking()


def test_importing_shoal_changes_nothing_in_torch():
    program = """
import torch.distributed.tensor as d
from torch.optim import optimizer as o
def state():
    handlers = d.DTensor._op_dispatcher._custom_op_handlers
    hooks = o._global_optimizer_pre_hooks, o._global_optimizer_post_hooks
    return [*o._foreach_supported_types], [*handlers], [*map(len, hooks)], {**vars(d.DTensor)}
before = state()
import shoal
[getattr(shoal, name) for name in ("distribute", "shard", "MoE", "Recipe", "optim")]
shoal.init(device="cpu")
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_lint_finds_a_private_name_outside_compat(tmp_path):
    pytest.importorskip("importlinter")
    from tests.private_names import private_uses

    (tmp_path / "compat").mkdir()
    (tmp_path / "compat" / "a.py").write_text("import torch._C")
    (tmp_path / "b.py").write_text("from torch.utils import _pytree\nx._own = x._base\nx._own")
    assert private_uses(tmp_path) == ["b.py:1 uses _pytree", "b.py:2 uses _base"]
