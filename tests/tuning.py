"""Takes a first step of a language recipe, and computes it again with transformers alone."""

import torch
import transformers

import shoal
from shoal.cli._train import specify_command
from shoal.distributed import Place
from shoal.training import Trainer
from tests import families
from tests.runs import words


def first_step(arguments, layout="dp=1", disturbs=False):
    """The step's metrics and whole gradients. `disturbs` first moves the adapters off zero."""
    spec = specify_command(words(arguments, "--layout", layout), Place.from_environment())
    trainer, grads = Trainer(spec, shoal.init(layout, device="cpu", dtensor_rules=False)), {}
    if disturbs:
        trainer.step(1)

    def keep():
        for name, p in trainer.model.named_parameters():
            if p.grad is not None:
                grads[name] = shoal.whole(p.grad).clone()

    return trainer.step(1 + disturbs, keep), grads


def load(folder, dtype=torch.float64):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )


def padded(chats):
    """For the template of `tests.families`, in which an answer runs from its colon to <end>."""
    tokenizer = families.tokenizer()
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, ids in zip(labels, batch["input_ids"], strict=True):
        tokens, answers = tokenizer.convert_ids_to_tokens(ids), False
        for place, token in enumerate(tokens):
            row[place] = ids[place] if answers else -100
            answers = (answers and token != "<end>") or tokens[place - 1] == "assistant"
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "labels": labels,
    }


def step_of(model, batch):
    """Its loss with any balance loss, and its gradients."""
    if not getattr(model.config, "output_router_logits", False):
        batch.pop("attention_mask")  # The padding is on the right, where some take no mask.
    loss = model.train()(**batch, use_cache=False).loss
    loss.backward()
    return float(loss.detach()), {
        n: p.grad for n, p in model.named_parameters() if p.grad is not None
    }
