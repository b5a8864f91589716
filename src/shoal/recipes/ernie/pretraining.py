"""Masked tokens, sentence order and the dialogue task, on Chinese and English text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.data.text import find_stores, python_text
from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.data import MaskedSamples
from shoal.recipes.ernie.documents import Documents
from shoal.recipes.ernie.model import Ernie, Output
from shoal.recipes.ernie.task import Task
from shoal.training import Sampling


def documents_in(paths: Sequence[str], config: ErnieConfig) -> Documents:
    for path in paths:
        if find_stores(Path(path)):
            raise ShoalError(f"{path} is a token store, with no words marked; give its text.")
    return Documents(paths or [python_text()], config.text_field, config.encoding)


class Pretraining(Task):
    architecture = "ErnieForPreTraining"
    _losses: tuple[str, ...] = ("masked", "order")

    def samples(self, paths: Sequence[str]) -> MaskedSamples:
        samples = MaskedSamples(documents_in(paths, self.config), self.tokenizer, self.config)
        if len(samples.store.turns):
            self._losses = "masked", "order", "dialogue"
        return samples

    def unused(self) -> set[str]:
        self.samples(self.config.data)
        return {"dialogue"} - {*self._losses}

    def build_model(self, vocab_size: int) -> Ernie:
        return Ernie(self.config.model, vocab_size)

    def loss(self, output: Output, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sums = {"masked": output.masked}
        for task in self._losses[1:]:
            logits = getattr(output, task).to(output.masked.dtype)
            sums[task] = F.cross_entropy(logits, targets[task], reduction="sum")
        return sums

    def counts(self, targets: Mapping[str, Tensor]) -> dict[str, float]:
        return {task: int((targets[task] != IGNORED).sum()) for task in self._losses}

    def observe(self, output: Output, targets: Mapping[str, Tensor]) -> Tensor:
        """Return one row, of each task's right answers and questions."""
        assert output.guesses is not None
        order, dialogue = output.order.argmax(1), output.dialogue.argmax(1)
        guesses = {"order": order, "dialogue": dialogue, "masked": output.guesses}
        truths = {**targets, "masked": targets["masked"][targets["masked"] != IGNORED]}
        right = [int((guesses[task] == truths[task]).sum()) for task in self._losses]
        return torch.tensor([[*right, *self.counts(targets).values()]])

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        right, asked = observations.sum(0).view(2, -1).tolist()
        named = zip(self._losses, right, asked, strict=True)
        return {f"{task}_accuracy": hits / count if count else None for task, hits, count in named}

    def summary(self, metrics: Mapping[str, Any]) -> list[str]:
        return ["  ".join(f"{t} {metrics[t]:.4f}" for t in self._losses if metrics[t] is not None)]

    @torch.no_grad()
    def generate(self, model: Ernie, prompt: str, sampling: Sampling) -> str:
        """Return the prompt with its likeliest token for each [MASK], filled in from the left."""
        if sampling.chat:
            raise ShoalError("--chat is for runs of gpt and lm; leave it out.")
        tokenizer, (text, *rest) = self.tokenizer, prompt.split("[MASK]")
        if not rest:
            raise ShoalError(
                "--prompt has no [MASK] for ernie to fill in; write one for each token."
            )
        ids, holes = [tokenizer.start_id, *tokenizer.encode(text)], []
        for part in rest:
            holes.append(len(ids))
            ids += [tokenizer.mask_id, *tokenizer.encode(part)]
        if len(ids) >= model.config.positions:
            raise ShoalError(
                f"--prompt is over the model's {model.config.positions} tokens; cut it."
            )
        tokens = torch.tensor([[*ids, tokenizer.end_id]], device=model.embedding.weight.device)
        for hole, part in zip(holes, rest, strict=True):
            labels = torch.full_like(tokens, IGNORED)
            labels[0, hole] = 0
            inputs = tokens, torch.zeros_like(tokens), tokens.new_tensor([len(ids) + 1]), labels
            best = int(model(*inputs, among=tokens.new_tensor(tokenizer.ordinary)).guesses)
            tokens[0, hole], piece = best, tokenizer.backend.id_to_token(best)
            text = (
                text.rstrip(" ") + piece[2:] + part
                if piece.startswith("##")
                else text + piece + part
            )
        return text
