"""The scripts that a user would write in place of Shoal's commands, for commands.py to time.

The first argument names a function, which gets the others. Each imports only what it needs.
"""

import json
import sys
from itertools import islice
from pathlib import Path
from typing import Any

BATCH = 32


def records(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_records(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def language_model(name: str, adapter: str = "", dtype: str = "float32") -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


def prepare(tokenizer_file: str, data: str, out: str) -> None:
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer, lengths = Tokenizer.from_file(tokenizer_file), []
    with Path(data).open() as lines, Path(f"{out}.bin").open("wb") as file:
        while texts := [json.loads(line)["text"] for line in islice(lines, 1000)]:
            for encoded in tokenizer.encode_batch_fast(texts):
                lengths.append(len(tokens := np.array([*encoded.ids, 0], np.uint16)))
                file.write(tokens.tobytes())
    np.save(f"{out}.npy", lengths)


def evaluate(name: str, data: str) -> None:
    """Take one chat at a time, which needs no padding, with logits only for its answer."""
    import torch

    (model, tokenizer), total, count = language_model(name), 0.0, 0
    for record in records(data):
        messages = record["messages"]
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        targets = tokens[0, len(prompt["input_ids"]) :]
        with torch.inference_mode():
            logits = model(tokens[:, :-1], logits_to_keep=len(targets), use_cache=False).logits
        total += torch.nn.functional.cross_entropy(logits[0], targets, reduction="sum").item()
        count += len(targets)
    print(total / count)


def answers(model: Any, tokenizer: Any, prompts: list[str], tokens: int) -> list[str]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(**batch, max_new_tokens=tokens, do_sample=False)
    return tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], True)


def generate(name: str, data: str, tokens: str, out: str) -> None:
    rows = records(data)
    texts = answers(*language_model(name), [row["prompt"] for row in rows], int(tokens))
    write_records(out, [row | {"completion": text} for row, text in zip(rows, texts, strict=True)])


def converse(name: str, adapter: str, tokens: str, *prompts: str) -> None:
    model, tokenizer = language_model(name, adapter)
    for prompt in prompts:
        print(answers(model, tokenizer, [prompt], int(tokens)))


def predict(name: str, data: str, out: str) -> None:
    """Sort the texts by length, so that batches have next to no padding."""
    import pandas
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, rows = AutoTokenizer.from_pretrained(name), pandas.read_csv(data)
    tokens = tokenizer(rows.text.tolist(), truncation=True)["input_ids"]
    scores = torch.empty(len(rows), model.config.num_labels)
    with torch.inference_mode():
        for some in torch.tensor([*map(len, tokens)]).argsort().split(BATCH):
            batch = tokenizer.pad({"input_ids": [tokens[n] for n in some]}, return_tensors="pt")
            scores[some] = model(**batch).logits.softmax(-1)
    pandas.DataFrame(scores.numpy()).to_csv(out, index=False)


def export(name: str, adapter: str, out: str) -> None:
    for part in language_model(name, adapter, "auto"):
        part.save_pretrained(out)


def read_metrics(run: str) -> None:
    import pandas

    print(pandas.read_json(f"{run}/metrics.jsonl", lines=True).loss.describe())


def train(name: str, data: str, held_out: str, steps: str, batch: str, out: str) -> None:
    """Evaluate before and after, as Shoal does."""
    import datasets
    import peft
    import trl

    settings = trl.SFTConfig(
        out, max_steps=int(steps), per_device_train_batch_size=int(batch), use_cpu=True, bf16=False,
        gradient_checkpointing=False, optim="adamw_torch_fused", eval_on_start=True,
        eval_strategy="steps", eval_steps=int(steps), report_to=[], disable_tqdm=True,
    )  # fmt: skip
    training, validation = (
        datasets.Dataset.from_list(
            [
                {"prompt": r["messages"][:-1], "completion": r["messages"][-1:]}
                for r in records(path)
            ]
        )
        for path in (data, held_out)
    )
    model, tokenizer = language_model(name)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.SFTTrainer(model, settings, None, training, validation, tokenizer, peft_config=lora).train()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
