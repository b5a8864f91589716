"""Group relative policy optimization, with the loss and the advantages that TRL has by default.

Shapes: B prompts on this rank, G answers to each, S positions, K choices of a token.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shoal.distributed import Mesh, gather_json
from shoal.generation import Answer, Sampling, mean_of
from shoal.nn import Head
from shoal.ops import IGNORED
from shoal.random import key_of
from shoal.recipes.language.config import GRPOConfig
from shoal.recipes.language.data import Question
from shoal.recipes.language.objectives import Batch, Objective
from shoal.training import weight_dtype

if TYPE_CHECKING:
    from shoal.recipes.language.recipe import LanguageRecipe

_SPREAD_FLOOR = 1e-4


def _spread(rewards: Sequence[float | None]) -> float:
    given = [reward for reward in rewards if reward is not None]
    return stdev(given) if given[1:] else 0.0


def advantages_of(rewards: Sequence[float | None]) -> list[float]:
    """Standardize the rewards of one prompt's answers. An answer without one teaches nothing."""
    mean, spread = mean_of(rewards) or 0.0, _spread(rewards)
    return [
        (r - mean) / (spread + _SPREAD_FLOOR) if spread and r is not None else 0.0 for r in rewards
    ]


def _log_probs(temperature: float, head: Head, rows: Tensor, targets: Tensor) -> Tensor:
    return -head.losses(False, rows, targets, temperature)


class GRPO(Objective):
    """The model answers each prompt G times, and learns from the answers that beat the others."""

    step = 0

    def __init__(self, config: GRPOConfig) -> None:
        self._config, self._metrics = config, dict[str, Any]()
        self._is_first_update = True
        self._distances: list[Tensor] = []
        self._divergences: list[Tensor] = []
        self._tokens = 1

    def complete(self, recipe: "LanguageRecipe[Any]", model: nn.Module, batch: Batch) -> Batch:
        """Turn prompts into their scored answers. A later update takes those as they are."""
        self._is_first_update = isinstance(questions := batch[1], list)
        if not self._is_first_update:
            return batch
        answers = self._answers(recipe, model, questions)
        advantages, longest = self._scored(recipe, model, questions, answers)
        inputs, targets = _padded(answers, self._config.group, longest, weight_dtype(recipe.config))
        targets["advantages"] = targets["log_probs"].new_tensor(advantages)
        inputs["readout"] = partial(_log_probs, self._config.temperature)
        if self._config.kl:
            targets["reference"] = recipe.reference_outputs(model, inputs)
        return inputs | _routes(answers, inputs["tokens"].shape), targets

    def _answers(
        self, recipe: "LanguageRecipe[Any]", model: nn.Module, questions: list[Question]
    ) -> list[Answer]:
        """Generate this rank's answers, in the order of their prompts."""
        config, seq_len = self._config, recipe.config.seq_len
        if recipe.is_traced:  # A plan has no values, and reckons with answers of the full length.
            sizes = [min(config.max_tokens, seq_len - len(each.tokens)) for each in questions]
            return [
                Answer(0, 0, question.tokens, [sample] * size, log_probs=[0.0] * size)
                for question, size in zip(questions, sizes, strict=True)
                for sample in range(config.group)
            ]
        seed = key_of(recipe.config.seed, self.step)
        sampling = Sampling(config.max_tokens, config.temperature, top_k=0, seed=seed)
        generator = replace(
            recipe.generator(model, True, config.batch), context=seq_len, slides=False
        )
        steps = generator.steps([each.tokens for each in questions], config.group, sampling, True)
        ended = [answer for running in steps for answer in running if answer.is_done]
        return sorted(ended, key=lambda answer: (answer.number, answer.sample))

    def _scored(
        self, recipe: "LanguageRecipe[Any]", model: nn.Module, questions: list[Question],
        answers: list[Answer],
    ) -> tuple[list[list[float]], int]:  # fmt: skip
        """Return this rank's advantages (B, G), and the most tokens that any rank's sample has."""
        size, mesh, prompting = self._config.group, recipe.mesh_of(model), recipe.prompting(True)
        if recipe.is_traced:
            return [[1.0] * size] * len(questions), max(map(_length, answers))
        own = [
            [
                questions[a.number].number,
                prompting.text_of(a),
                a.tokens,
                a.is_stopped,
                a.entropy,
                _length(a),
            ]
            for a in answers
        ]
        shares = gather_json(own, mesh._data)
        numbers, texts, tokens, stopped, entropies, lengths = zip(
            *(row for share in shares for row in share), strict=True
        )
        prompts = [questions[0].prompts[number] for number in numbers]
        scores = recipe.rewards(prompts, texts, tokens, mesh.group())
        groups = [scores["reward"][n : n + size] for n in range(0, len(prompts), size)]
        self._tokens = sum(map(len, tokens))
        self._metrics = {name: mean_of(each) for name, each in scores.items()} | {
            "reward_std": fmean(map(_spread, groups)),
            "answer_tokens": self._tokens / len(tokens),
            "cut_off": 1 - fmean(stopped),
            "entropy": math.fsum(entropies) / self._tokens,
        }
        first = sum(map(len, shares[: mesh.data_rank])) // size
        return [advantages_of(each) for each in groups[first : first + len(questions)]], max(
            lengths
        )

    def loss(self, output: Tensor, targets: dict[str, Tensor]) -> Tensor:
        """Sum the clipped surrogate over the answers' tokens, for log-probabilities (B, G, S)."""
        config, mask = self._config, targets["mask"]
        log_ratios = output - targets["log_probs"]  # Both are 0 outside the answers.
        ratios = log_ratios.exp()
        if config.ratio == "sequence":
            ratios = (log_ratios.sum(2, keepdim=True) / mask.sum(2, keepdim=True)).exp()
        advantages = targets["advantages"][..., None]
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
        losses = -torch.minimum(ratios * advantages, clipped * advantages)
        if config.kl:
            gaps = targets["reference"] - output
            divergences = (gaps.exp() - gaps - 1) * log_ratios.exp()
            losses = losses + config.kl * divergences
        if self._is_first_update and output.numel():
            self._distances.append(log_ratios.detach().expm1().abs().max())
            self._divergences += [divergences.detach().sum()] if config.kl else []
        return (losses * mask).sum()

    def count(self, targets: dict[str, Tensor]) -> int:
        return int(targets["mask"].sum())

    def take_metrics(self, mesh: Mesh) -> dict[str, Any]:
        own = max(map(float, self._distances), default=0.0), sum(map(float, self._divergences))
        self._distances, self._divergences = [], []
        distances, divergences = zip(*gather_json(own, mesh._loss_group), strict=True)
        divergence = {"kl": sum(divergences) / self._tokens} if self._config.kl else {}
        return self._metrics | divergence | {"ratio_distance": max(distances)}


def _length(answer: Answer) -> int:
    """Return how many tokens the model reads: all but the answer's last."""
    return len(answer.prompt) + len(answer.tokens) - 1


def _padded(
    answers: list[Answer], group: int, longest: int, dtype: torch.dtype
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Lay the answers out as (B, G, S) inputs and targets."""

    def laid_out(rows: list[list[Any]], filler: float, dtype: torch.dtype) -> Tensor:
        filled = [[*row, *[filler] * (longest - len(row))] for row in rows]
        return torch.tensor(filled, dtype=dtype).view(-1, group, longest)

    def after_prompts(rows: list[list[Any]], filler: float, dtype: torch.dtype) -> Tensor:
        starts = (len(answer.prompt) - 1 for answer in answers)
        return laid_out(
            [[filler] * n + row for n, row in zip(starts, rows, strict=True)], filler, dtype
        )

    inputs = {
        "tokens": laid_out([[*a.prompt, *a.tokens[:-1]] for a in answers], 0, torch.int64),
        "targets": after_prompts([answer.tokens for answer in answers], IGNORED, torch.int64),
        "lengths": torch.tensor([_length(answer) for answer in answers]).view(-1, group),
    }
    log_probs = after_prompts([answer.log_probs for answer in answers], 0, dtype)
    return inputs, {"log_probs": log_probs, "mask": inputs["targets"] != IGNORED}


def _routes(answers: list[Answer], shape: torch.Size) -> dict[str, Any]:
    """Return the input with each block's experts (B, G, S, K), for a model that has any."""
    routes = {}
    for block, first in answers[0].routes[0].items() if answers[0].routes else ():
        chosen = first.new_zeros(len(answers), shape[2], first.shape[1], dtype=torch.int16)
        for row, answer in zip(chosen, answers, strict=True):
            row[: _length(answer)] = torch.cat([step[block] for step in answer.routes])
        routes[block] = chosen.unflatten(0, shape[:2])
    return {"routes": routes} if routes else {}
