"""Writes tiny quantized checkpoints, and has each format's own library decode them."""

import json

import pytest
import torch
import transformers
from open_models import write_mxfp4
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests import families

# A split of the attention's 64 inputs in two cuts these, as it does those of NF4.
FP8_BLOCK = [8, 64]


def rewrite(folder, change=lambda weights: None, **settings):
    """Let `change` edit the weights in place, and add the settings to config.json."""
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def publish_mxfp4(folder):
    sizes = {"intermediate_size": 64, "layer_types": ["sliding_attention", "full_attention"]}
    families.publish("gpt_oss", folder, torch.bfloat16, num_hidden_layers=2, **sizes)
    return write_mxfp4(folder)


def publish_fp8(folder, family="qwen3_moe"):
    def pack(weights):
        for key in [key for key in weights if "_proj" in key and weights[key].dim() == 2]:
            block = [min(pair) for pair in zip(FP8_BLOCK, weights[key].shape, strict=True)]
            config = transformers.FineGrainedFP8Config(weight_block_size=block)
            owner = type("Quantizer", (), {"quantization_config": config})
            weights.update(Fp8Quantize(owner).convert({key: weights[key]}))

    families.publish(family, folder, torch.bfloat16, num_hidden_layers=2)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": FP8_BLOCK}
    return rewrite(folder, pack, quantization_config=config)


def publish_nf4(folder, nested=True, storage="uint8"):
    """Rows of 32 and of 24 values, so that blocks of 64 run on into the next row."""
    pytest.importorskip("bitsandbytes")
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    plain = families.publish("qwen2_moe", folder.with_name("bf16"), **layers)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        plain, dtype=torch.bfloat16, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder)
    families.tokenizer().save_pretrained(folder)
    return folder


PUBLISHERS = {"mxfp4": publish_mxfp4, "fp8": publish_fp8, "nf4": publish_nf4}


def decoded(folder):
    """Return the model in fp64, as transformers and bitsandbytes decode it."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    options = {"experts_implementation": "eager", "device_map": "cpu"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    if config["quant_method"] == "bitsandbytes":
        return load(folder, **options).dequantize().apply(lambda x: torch.nn.Module.double(x))
    is_fp8 = config["quant_method"] == "fp8"
    kind = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    options["quantization_config"] = kind(dequantize=True)
    return load(folder, dtype=torch.float64, **options).double()
