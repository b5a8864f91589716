"""A recorded pass, against the same pass run afresh on other inputs."""

import pytest
import torch
import torch.nn.functional as F

from shoal.ops import (
    Cursor,
    ExpertWeights,
    Routed,
    cached_attention,
    graph,
    grouped_experts,
    linear,
    record,
    rms_norm,
)


def mixed(x, weight):
    counts = torch.tensor([1.0, 2.0]).add_(x[0, :2])
    scores, best = linear(rms_norm(x, weight[0].float(), 1e-5), weight).topk(2)
    with torch.autocast("cpu", enabled=False):
        exact = x @ x.T
    sums = torch.zeros(len(x), 64).scatter_add_(1, best, scores.float().softmax(1) * counts)
    return (F.silu(sums.T.reshape(-1, 8)) @ x[0, :8])[best.flatten() % 8] + exact.sum()


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_replay_gives_the_result_for_new_inputs(threads, autocasts):
    with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
        x, weight = torch.randn(3, 64), torch.randn(64, 64).bfloat16()
        out, recorded = record(lambda: mixed(x, weight))
        for _ in range(2):
            before = out.clone()
            x.normal_()
            recorded.replay()
            assert torch.equal(out, mixed(x, weight))
            assert not torch.equal(out, before)


@torch.no_grad()
def test_replayed_experts_follow_their_new_choices(threads):
    tokens, weights = torch.randn(40, 128), torch.rand(40, 2)
    experts = ExpertWeights(torch.randn(4, 512, 128), torch.randn(4, 128, 512), None, None, None)
    experts = experts._replace(gate=torch.randn(4, 512, 128))
    choices = torch.randint(-1, 2, (40, 2))
    out, recorded = record(lambda: grouped_experts(tokens, Routed(choices, weights), experts))
    for least, most in [(0, 4), (-1, 4), (3, 4), (-1, 0)]:
        choices.random_(least, most)
        recorded.replay()
        hidden = F.silu(tokens @ experts.gate.mT) * (tokens @ experts.up.mT)
        each = (hidden @ experts.down.mT)[choices, torch.arange(40)[:, None]]
        expected = (each * (weights * (choices >= 0))[..., None]).sum(1)
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=0.02)


@pytest.mark.parametrize(
    "looks",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if (x > 0).any() else -x,
        lambda x: x[: x.argmax()],
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x + bool((x + 1)[1:].data_ptr()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.long().abs().bincount(),
        lambda x: (x + 1).unsqueeze_(0),
    ],
)
@torch.no_grad()
def test_a_pass_that_depends_on_values_gives_no_graph(looks):
    x = torch.randn(5)
    out, recorded = record(lambda: looks(x))
    assert recorded is None
    assert torch.equal(out, looks(x))


def test_a_pass_that_would_keep_too_much_gives_no_graph(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_BYTES", 1000)
    assert record(lambda: torch.ones(100) + 1)[1] is not None
    assert record(lambda: torch.ones(200) + 1)[1] is None


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_cached_attention_is_attention_to_each_sequences_own_past(threads, dtype, window):
    lengths, like = torch.tensor([0, 299, 7]), {"dtype": dtype}
    keys, values = torch.randn(4, 2, 300, 24, **like), torch.randn(4, 2, 300, 10, **like)
    query, key, value = (torch.randn(3, *each, **like) for each in [(6, 24), (2, 24), (2, 10)])
    cursor = Cursor(torch.arange(3), lengths, 300)
    out = cached_attention(query, key, value, keys, values, cursor, window=window)
    for row, length in enumerate(lengths.tolist()):
        assert torch.equal(keys[row, :, length], key[row])
        assert torch.equal(values[row, :, length], value[row])
        past = (x[row, :, : length + 1][:, -(window or 300) :] for x in (keys, values))
        expected = F.scaled_dot_product_attention(query[row, :, None], *past, enable_gqa=True)
        torch.testing.assert_close(out[row], expected[:, 0])
