import pytest
import torch

from shoal.recipes.gpt.config import ModelConfig
from shoal.recipes.gpt.model import GPT
from shoal.training.optimizer import OptimConfig, usual_optimizer


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {5: 1.0, 10: 2.0, 40: 1.55, 55: 1.1, 100: 0.2}),
        ("linear", {1: 0.2, 10: 2.0, 40: 1.4, 100: 0.2}),
        ("wsd", {5: 1.0, 40: 2.0, 80: 2.0, 90: 1.1, 100: 0.2}),
    ],
)
def test_schedule(schedule, expected):
    config = OptimConfig(lr=2.0, schedule=schedule, warmup=10)
    assert {step: config.learning_rate(step, 100) for step in expected} == pytest.approx(expected)


def test_biases_and_norms_are_spared_from_decay():
    model = GPT(ModelConfig(style="gpt2", hidden=8, layers=1, heads=2), 10, 4)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    usual_optimizer(model, OptimConfig(lr=1.0, weight_decay=0.5)).step()
    for name, parameter in model.named_parameters():
        assert parameter.unique().item() == (1 if "bias" in name or "norm" in name else 0.5), name
