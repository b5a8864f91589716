"""Fine-tuning BERT to classify, in samples a second, against transformers' Trainer.

Both sides train the same model on the same file, with dropout, clipping and fused AdamW. The peer's
batches are grouped by length, so they have next to no padding. Its loop is Trainer's own, which a
callback holds after each step.
"""

import argparse
import queue
import statistics
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas
from harness import describe_machine, take_turns
from workloads import shoal_step

from shoal.devices import has_bf16_products, keep_freed_memory

BATCH, REPEATS = 32, 10
# The peer sorts each 50 batches by length, so only whole runs of 50 are fair to either side.
ROUNDS_IN_A_RUN = 50 // REPEATS


def trainer_step(
    name: str, data: Path, folder: str, bf16: bool, tuned: bool
) -> Callable[[], object]:
    import transformers as hf

    if tuned:
        keep_freed_memory()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    rows, tokenizer = pandas.read_csv(data, sep="\t"), hf.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(rows.sentence.tolist(), truncation=True)["input_ids"]
    samples = [{"input_ids": t, "labels": y} for t, y in zip(tokens, rows.label, strict=True)]
    asked, done = queue.SimpleQueue(), queue.SimpleQueue()

    class Held(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            done.put(None)
            asked.get()

    settings = hf.TrainingArguments(
        folder, per_device_train_batch_size=BATCH, train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused", use_cpu=True, save_strategy="no", logging_strategy="no",
        disable_tqdm=True, report_to=[], bf16=bf16,
    )  # fmt: skip
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    trainer = hf.Trainer(
        model, settings, train_dataset=samples, processing_class=tokenizer, callbacks=[Held()]
    )
    threading.Thread(target=trainer.train, daemon=True).start()
    done.get(timeout=600)
    return lambda: (asked.put(None), done.get(timeout=600))


def compare(options: argparse.Namespace, precision: str, folder: str) -> None:
    arguments = f"ernie --task classify --text-field sentence --batch {BATCH} --device cpu".split()
    arguments += ["--init-from", options.model, "--data", str(options.phrases), "--out", folder]
    bf16 = precision == "bf16"
    peer = partial(trainer_step, options.model, options.phrases, f"{folder}/peer", bf16)
    contenders = {
        "Shoal": partial(shoal_step, [*arguments, "--precision", precision]),
        "Trainer": partial(peer, False),
        "Trainer, Shoal's allocator": partial(peer, True),
    }
    peaks: dict[str, int] = {}
    seconds = take_turns(contenders, options.runs * ROUNDS_IN_A_RUN, REPEATS, 1, peaks)
    means = {name: statistics.mean(times) for name, times in seconds.items()}
    for name, mean in means.items():
        ratio = "" if name == "Shoal" else f"{mean / means['Shoal']:.2f}×"
        figures = f"{BATCH / mean:.1f} | {peaks[name] / 2**30:.1f} | {ratio}"
        print(f"| {precision} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phrases", type=Path, required=True, help="SST-2's training set")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--runs", type=int, default=1, help="of 50 steps")
    options = parser.parse_args()
    print(describe_machine("torch", "transformers"))
    print(f"| Precision | Contender | Samples/s | Peak (GiB) | Shoal's speed-up |\n{'|---' * 5}|")
    # Without bf16 products, torch only emulates them, slowly.
    for precision in ("fp32", "bf16")[: 1 + has_bf16_products()]:
        with tempfile.TemporaryDirectory() as folder:
            compare(options, precision, folder)


if __name__ == "__main__":
    main()
