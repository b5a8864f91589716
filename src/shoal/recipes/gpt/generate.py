"""Continues a prompt, one token at a time, with a key-value cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shoal.nn.attention import KeyValueCache
from shoal.random import key_of
from shoal.recipes.gpt.model import GPT
from shoal.training import Sampling


def _pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / sampling.temperature).softmax(0)
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])


@torch.no_grad()
def continuation(
    model: GPT, prompt: Sequence[int], sampling: Sampling, known: int
) -> Iterator[int]:
    """The tokens that follow `prompt`, from the first `known` of the vocabulary.

    When the model's context is full, the cache starts again from its later half.
    """
    generator = torch.Generator().manual_seed(key_of(sampling.seed))
    window = min(model.context, len(prompt) + sampling.max_tokens)
    tokens = list(prompt)
    unread, caches = tokens[-window:], [KeyValueCache(window) for _ in model.blocks]
    for _ in range(sampling.max_tokens):
        if caches[0].length == window:
            unread = tokens[-max(1, window // 2) :]
            caches = [KeyValueCache(window) for _ in model.blocks]
        features = model.features(torch.tensor([unread], device=model.head.weight.device), caches)
        unread = [_pick(model.head(features[0, -1])[:known].cpu(), sampling, generator)]
        tokens += unread
        yield unread[0]
