"""Answers many prompts at once, on any layout. A sequence that ends gives up its place.

Shapes: B running sequences, V vocabulary.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.distributed import Mesh, gather_integers, gather_json
from shoal.errors import ShoalError
from shoal.generation.cache import Decoder
from shoal.generation.sampling import Sampling, draw, penalized
from shoal.nn import Routing
from shoal.random import key_of

# Further prompts wait for the next step, which bounds a step's activations.
_PROMPT_TOKENS = 2048


@dataclass(eq=False)
class Answer:
    number: int
    """Of its prompt."""
    sample: int
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    """With the token that stopped it, if one did."""
    is_stopped: bool = False
    is_done: bool = False
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    """Summed over its tokens."""
    routes: list[dict[int, Tensor]] = field(default_factory=list)
    """For each step and block, the experts (tokens, top_k) of the tokens that were read."""
    key: int = 0
    cached: int = 0
    """How many of its tokens the cache holds."""

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens[:-1] if self.is_stopped else self.tokens


@dataclass(frozen=True)
class Generator:
    """Every rank of the mesh makes the same calls, and calls the model equally often."""

    new_decoder: Callable[[], Decoder]
    mesh: Mesh
    setting: Callable[[], AbstractContextManager[object]]
    """Entered for each call of the model."""
    stops: Collection[int]
    known: int
    """The tokens that the tokenizer has. A model may have rows for more."""
    context: int
    slides: bool
    """Whether a sequence that fills the context goes on from its later half. Otherwise it ends."""
    batch: int = 32
    """The most sequences that run on one rank."""

    def answers(
        self, prompts: Sequence[Sequence[int]], samples: int, sampling: Sampling
    ) -> Iterator[list[Answer]]:
        """Yield each prompt's answers in order. The ranks share the work, and all get them all."""
        group, ready, due = self.mesh._data, dict[int, list[Answer]](), 0
        for running in self.steps(prompts[group.rank :: group.size], samples, sampling):
            ended = [[a.number, a.sample, a.tokens, a.is_stopped] for a in running if a.is_done]
            for rank, theirs in enumerate(gather_json(ended, group)):
                for own, sample, tokens, is_stopped in theirs:
                    number = own * group.size + rank
                    answer = Answer(number, sample, prompts[number], tokens, is_stopped, True)
                    ready.setdefault(number, []).append(answer)
            while len(ready.get(due, ())) == samples:
                yield sorted(ready.pop(due), key=lambda answer: answer.sample)
                due += 1

    def steps(
        self, prompts: Sequence[Sequence[int]], samples: int, sampling: Sampling,
        for_training: bool = False,
    ) -> Iterator[list[Answer]]:  # fmt: skip
        """Answer this rank's prompts, and yield after each step the answers that it advanced.

        With `for_training` they also note their log-probabilities, entropy and routes.
        """
        decoder, rows = self.new_decoder(), list[Answer]()
        groups, waiting = self._groups(prompts, samples, sampling.seed), deque[list[Answer]]()
        while True:
            going = [row for row, answer in enumerate(rows) if not answer.is_done]
            full = [row for row in going if rows[row].cached == self.context]
            waiting.extendleft([rows[row]] for row in full)
            kept = _compacted([row for row in going if row not in full])
            new = self._admitted(decoder, len(kept), waiting, groups)
            if not any(map(any, gather_integers([len(kept) + len(new)], self.mesh._data))):
                return
            rows, unread = [rows[row] for row in kept], [self._unread(group[0]) for group in new]
            tokens, copies = [answer.tokens[-1] for answer in rows], [len(group) for group in new]
            rows += [answer for group in new for answer in group]
            if not rows:  # A rank with nothing left must still answer its peers' collectives.
                unread, copies = [[0]], [1]
            routing = Routing() if for_training else None
            with torch.no_grad(), self.setting(), _uncompiled():
                logits, places = decoder.step(kept, tokens, unread, copies, routing)
            for row, (answer, read) in enumerate(zip(rows, places, strict=False)):
                answer.cached = len(read) + (answer.cached if row < len(kept) else 0)
                if routing and routing.choices:
                    answer.routes.append({n: each[read] for n, each in routing.choices.items()})
            if rows:
                self._advance(rows, logits, sampling, for_training)
            yield rows

    def _groups(
        self, prompts: Sequence[Sequence[int]], samples: int, seed: int
    ) -> Iterator[list[Answer]]:
        """Yield the answers that start together, and so compute their prompt once."""
        for number, prompt in enumerate(prompts):
            key = key_of(seed, "answer", *prompt)
            every = [Answer(number, n, prompt, key=key_of(key, n)) for n in range(samples)]
            yield from (every[n : n + self.batch] for n in range(0, samples, self.batch))

    def _admitted(
        self, decoder: Decoder, running: int, waiting: deque[list[Answer]],
        groups: Iterator[list[Answer]],
    ) -> list[list[Answer]]:  # fmt: skip
        """Take the next groups, for as long as there is room for them."""
        new: list[list[Answer]] = []
        room, tokens = self.batch - running, 0
        while tokens < _PROMPT_TOKENS and (
            group := waiting.popleft() if waiting else next(groups, [])
        ):
            first, unread = (self._unread(each[0]) for each in ([*new, group][0], group))
            if len(group) > room or not decoder.admits(running, first, unread):
                waiting.appendleft(group)
                break
            new.append(group)
            room, tokens = room - len(group), tokens + len(unread)
        return new

    def _unread(self, answer: Answer) -> Sequence[int]:
        """Return the tokens with which a sequence starts, or starts again."""
        if not answer.tokens:
            return answer.prompt[-self.context :]
        return [*answer.prompt, *answer.tokens][-max(1, self.context // 2) :]

    def _advance(
        self, rows: list[Answer], logits: Tensor, sampling: Sampling, for_training: bool
    ) -> None:
        """Give each answer its next token, by logits (B, V)."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if not logits.amax(1).isfinite().all():
            raise ShoalError(
                "the model's logits are not finite; use a wider --precision or an earlier "
                "checkpoint."
            )
        sites = torch.tensor([[a.key, len(a.tokens)] for a in rows], device=logits.device)
        scores = logits
        if sampling.repetition_penalty != 1:
            seen = [[*answer.prompt, *answer.tokens] for answer in rows]
            scores = penalized(logits, seen, sampling.repetition_penalty)
        tokens = draw(scores[:, : self.known], sites[:, 0], sites[:, 1], sampling)
        if for_training:
            logs = (logits / sampling.temperature).log_softmax(1)
            entropies = -(logs.exp() * logs).nansum(1)
            figures = torch.stack([logs.gather(1, tokens[:, None])[:, 0], entropies], 1).tolist()
            for answer, (log_prob, entropy) in zip(rows, figures, strict=True):
                answer.log_probs.append(log_prob)
                answer.entropy += entropy
        for answer, token in zip(rows, tokens.tolist(), strict=True):
            answer.tokens += [token] if sampling.max_tokens else []
            answer.is_stopped = bool(answer.tokens) and token in self.stops
            is_full = len(answer.prompt) + len(answer.tokens) >= self.context and not self.slides
            is_long = len(answer.tokens) >= sampling.max_tokens
            answer.is_done = answer.is_stopped or is_full or is_long


def _compacted(going: list[int]) -> list[int]:
    """Order the rows that go on so that the fewest move: the last ones fill the gaps."""
    staying, movers = set(going), [row for row in going if row >= len(going)]
    return [row if row in staying else movers.pop() for row in range(len(going))]


def _uncompiled() -> AbstractContextManager[object]:
    """Run compiled blocks eagerly, since each step has other shapes."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()
