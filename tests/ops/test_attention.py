"""Each back end of `attention` against the formula, written out for one sequence at a time."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shoal.ops import Drop, Sequences, attend, attention, backends, flex
from shoal.random.draws import random_words
from tests.ops.test_kernels import assert_matches

LENGTHS = [300, 1, 70, 9]
OPTIONS = {
    "plain": {},
    "window": {"window": 20, "scale": 0.2},
    "sinks": {"sinks": True, "window": 70},
    "capped": {"softcap": 1.5, "sinks": True},
    "lightly capped": {"softcap": 50.0},
    "bidirectional": {"causal": False},
    "small values": {"size": 6},
}


def by_hand(
    query, key, value, sinks=None, *, asked, seen, causal=True, window=None, softcap=0, scale=None
):
    results, group = [], query.shape[1] // key.shape[1]
    for q, k, v in zip(query.split(asked), key.split(seen), value.split(seen), strict=True):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        weights = scores.exp() * ((back >= 0) & (back < (window or len(k))) | (not causal))
        total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        results.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(results)


def assert_right(name, dtype, tolerance, seen=LENGTHS, asked=None, packed=True, device="cpu"):
    options, asked = dict(OPTIONS[name]), asked or seen
    inputs = [torch.randn(sum(asked), 4, 10), torch.randn(sum(seen), 2, 10)]
    inputs += [torch.randn(sum(seen), 2, options.pop("size", 10))]
    inputs += [torch.randn(4) + 2] * options.pop("sinks", False)

    def ours(query, key, value, sinks=None):
        if not packed:
            rows = (x.unflatten(0, (len(seen), -1)) for x in (query, key, value))
            return attention(*rows, sinks=sinks, **options).flatten(0, 1)
        keys, queries = (Sequences.of(each, query.device) for each in (seen, asked))
        return attention(query, key, value, keys, queries=queries, sinks=sinks, **options)

    def theirs(*tensors):
        return by_hand(*tensors, asked=asked, seen=seen, **options)

    assert_matches(ours, theirs, *(x.to(device, dtype) for x in inputs), tolerance=tolerance)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_cpu_kernel(threads, name):
    assert_right(name, torch.float32, 3e-6)
    assert_right(name, torch.float32, 3e-6, seen=[90, 90], asked=[67, 67], packed=False)


@pytest.mark.parametrize("name", OPTIONS)
def test_plain_torch(name):
    assert_right(name, torch.float64, 1e-12)
    assert_right(name, torch.float64, 1e-12, seen=[300, 300], asked=[270, 270], packed=False)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_gpu_path_on_the_cpu(interpreter, monkeypatch, name):
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)
    assert_right(name, torch.float16, 3e-3, asked=[140, 1, 70, 2])


@pytest.mark.integration
def test_changing_lengths_compile_flex_attention_only_at_first(interpreter, monkeypatch):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    kernel = torch.compile(flex._attend, backend=counting, fullgraph=True)
    monkeypatch.setattr(flex, "compiled", lambda: kernel)
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)
    for lengths in ([140, 9], [300, 7, 20], [5, 400], [600], [130, 1, 1, 1]):
        assert_right("capped", torch.float16, 3e-3, seen=lengths)
    assert len(graphs) == 2


def test_a_compiler_that_fails_gives_one_line_and_plain_torch(interpreter, monkeypatch, caplog):
    def broken():
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(logging.getLogger("shoal"), "propagate", True)
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)
    monkeypatch.setattr(flex, "compiled", broken)
    monkeypatch.setattr(attend, "_uncompiled", set())
    for _ in range(2):
        assert_right("capped", torch.float16, 3e-3, seen=[9, 4])
    (line,) = caplog.messages
    assert "flex_attention does not compile (RuntimeError('no C compiler'))" in line


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_a_gpu(gpu, name):
    assert_right(name, torch.float16, 3e-3, device=gpu)
    assert_right(name, torch.float16, 3e-3, seen=[90, 90], packed=False, device=gpu)


@pytest.mark.parametrize("options", [{"causal": False}, {"window": 80, "softcap": 2.0}], ids=str)
def test_back_ends_drop_the_same_weights(threads, options):
    queries, keys = (Sequences.of(n, torch.device("cpu")) for n in ([3, 1, 270], [40, 1, 290]))
    drop = Drop(0.2, random_words(0, torch.arange(274)), 3)

    def attend(*inputs):
        return attention(
            *inputs[:3], keys, queries=queries, sinks=inputs[3], dropout=drop, **options
        )

    inputs = torch.randn(274, 2, 10), *torch.randn(2, 331, 2, 10), torch.randn(2)
    assert_matches(attend, attend, *inputs, tolerance=3e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_without_keys_follows_torchs_generator(dtype):
    query, value = torch.zeros(1, 64, 8, 64, dtype=dtype), torch.eye(64, dtype=dtype)

    def weights(seed):
        torch.manual_seed(seed)
        values = value[None, :, None].expand(query.shape)
        return 64 * attention(query, query, values, causal=False, dropout=Drop(0.25))

    assert weights(1).unique().tolist() == pytest.approx([0, 4 / 3])
    assert (weights(1) == 0).double().mean() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"window": 300}, {"softcap": 30.0}, {"sinks": 1}], ids=str)
def test_memory_is_linear_in_the_length(dtype, options):
    def elements(length):
        x, kept = torch.randn(1, length, 1, 8, dtype=dtype, requires_grad=True), {}
        given = {"sinks": x.new_ones(1)} if "sinks" in options else options

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with Largest() as largest:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                out = attention(x, F.relu(x), x, **given)
            out.sum().backward()
        return torch.tensor([largest.size, sum(kept.values())])

    assert (elements(2400) <= 2.5 * elements(1200)).all()
