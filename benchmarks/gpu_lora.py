"""A step of LoRA on two open models, cut to a few layers, against transformers with peft.

The vocabulary is cut in the same proportion, so that the head keeps its share of the step.
Shoal also runs Qwen3 under each --quantize, and gpt-oss in MXFP4.
"""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpu_turns import SHOAL, Row, compare, steps_taken
from lora_peers import Peer, batches_of, peft_step
from open_models import MODELS, TINY, write_chats, write_model, write_mxfp4, write_text
from workloads import shoal_step

RANK = 16
# Each model's layers, and the peer's kinds of attention, with whether it packs the samples.
CUTS = {
    "Qwen3-30B-A3B": (4, (("sdpa", True), ("sdpa", False), ("flex_attention", True))),
    "gpt-oss-20b": (2, (("eager", False), ("flex_attention", False))),
}


def _data(name: str, folder: Path, device: str) -> list[str]:
    """Qwen3 gets 32 chats of GSM8K's lengths in a step, and gpt-oss 2 × 4,096 tokens of text."""
    samples = 2 * steps_taken(device)
    if name.startswith("Qwen3"):
        batch, lengths = (32, ()) if device == "cuda" else (2, ((9, 14),))
        path = write_chats(folder / "chats.jsonl", samples * batch, *lengths)
        return f"--data {path} --batch {batch}".split()
    length = 4096 if device == "cuda" else 12
    path = write_text(folder / "text.txt", samples * 2 * length)
    return f"--data {path} --batch 2 --seq-len {length}".split()


def rows(name: str, device: str) -> Iterator[Row]:
    (layers, kinds), whole = CUTS[name], MODELS[name]
    words = whole["vocab_size"] * layers // whole["num_hidden_layers"] // 64 * 64
    cut = {"num_hidden_layers": layers, "vocab_size": words} if device == "cuda" else TINY
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_model(name, Path(folder, "model"), device, **cut))
        arguments = ["lm", "--init-from", model, *_data(name, Path(folder), device)]
        arguments += ["--lora.rank", str(RANK), "--device", device, "--out", f"{folder}/run"]
        batches = batches_of(arguments, steps_taken(device))
        setups = {SHOAL: partial(shoal_step, arguments)}
        if name.startswith("Qwen3"):
            others = {form: ["--quantize", form] for form in ("nf4", "fp8")}
        else:
            copy = shutil.copytree(model, Path(folder, "mxfp4"))
            others = {"mxfp4": ["--init-from", str(write_mxfp4(copy))]}
        for form, more in others.items():
            setups[f"{SHOAL}, {form}"] = partial(shoal_step, [*arguments, *more])
        for attention, packed in kinds:
            if device == "cuda" or attention != "flex_attention":  # It has no backward on a CPU.
                peer = Peer(RANK, True, attention=attention, packed=packed, device=device)
                who = f"peft, {attention}, {'packed' if packed else 'padded'}"
                setups[who] = partial(peft_step, model, batches, peer)
        yield from compare(f"LoRA on {name}", setups, device, speed=3, slower=1.3)
