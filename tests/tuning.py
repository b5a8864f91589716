"""Takes a first step of a language recipe, and computes it again with transformers alone."""

import json

import torch
import transformers

import shoal
from shoal.cli.train import specify_command
from shoal.distributed import Place
from shoal.training import Trainer
from tests import families
from tests.runs import command, words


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


def tune(recipe, source, out, *more, data="chats"):
    """Take two large steps from `source`, on chats or on pairs that lie beside the run `out`."""
    path = out.with_name(f"{data}.jsonl")
    chats = families.write_chats(path, 4)
    if data == "pairs":
        sides = zip(chats, chats[::-1], strict=True)
        pairs = ({"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in sides)
        path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    options = words("--data", path, "--val-data", path, "--batch 4 --steps 2 --optim.lr 0.02")
    command("train", recipe, "--init-from", source, options, *more, "--out", out)
    return out


def exported(run, *more, name="out"):
    command("export", run, *more, "--out", out := run.with_name(name))
    return out


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=torch.arange(7, 40)[None]).logits


def publish_wrapper(folder):
    """Save a language model inside a multimodal one, as Qwen3.5 comes, and return that one."""
    text = families.tiny_config(
        "qwen3_5_moe_text", num_hidden_layers=1, layer_types=["full_attention"]
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_position_embeddings": 4}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, **sizes}
    config = transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), vision_config=vision)
    transformers.Qwen3_5MoeForConditionalGeneration(config).save_pretrained(folder)
    families.tokenizer().save_pretrained(folder)
    return transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(folder)
