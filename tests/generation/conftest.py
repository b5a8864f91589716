import json

import pytest
import torch

from tests import families

REWARDS = """
import os

def length(completions, **fields):
    return [len(text_of(each).split()) for each in completions]

def matches(prompts, completions, answer, **fields):
    return [text_of(c).count(a) - 0.1 * len(p) for p, c, a in zip(prompts, completions, answer)]

def odd_only(completions, completion_ids, **fields):
    return [ids[0] if ids[0] % 2 else None for ids in completion_ids]

def fails_later(completions, **fields):
    fails_later.calls += 1
    if fails_later.calls == int(os.environ.get("FAILING_CALL", 0)):
        return 1 / 0
    return length(completions)

fails_later.calls = 0
short = lambda completions, **fields: [1.0]
nan = lambda completions, **fields: [float("nan")] * len(completions)

def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]
"""


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    """Has a model in bf16 that both recipes take, prompts of uneven lengths, and rewards."""
    folder = tmp_path_factory.mktemp("generation")
    changes = {"num_hidden_layers": 2, "router_aux_loss_coef": 0.0}
    families.publish("qwen3_moe", folder / "model", torch.bfloat16, **changes)
    (folder / "model" / "generation_config.json").write_text('{"eos_token_id": [2, 3, 20, 30]}')
    chats = families.write_chats(folder / "chats.jsonl", 7)
    prompts = ({"prompt": c[0]["content"], "answer": f"w{n}"} for n, c in enumerate(chats, 1))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(p) + "\n" for p in prompts))
    (folder / "rewards.py").write_text(REWARDS)
    return folder
