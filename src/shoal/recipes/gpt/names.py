"""What transformers calls each of the model's weights."""

import re
from typing import NamedTuple

_LLAMA = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "mlp.router": "mlp.gate",
}
_MIXTRAL_EXPERTS = {"gate": "w1", "down": "w2", "up": "w3"}
_GPT2 = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "attention_norm": "ln_1",
    **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "attn.c_attn"),
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
GPT2_JOINED = ("attention.query", "attention.key", "attention.value")
"""GPT-2 keeps these in one tensor. Inside its blocks, a matrix is (in, out)."""


class Name(NamedTuple):
    """ "blocks.3.attention.key.weight" is ("3", "attention.key", "weight")."""

    layer: str | None
    module: str
    field: str

    @classmethod
    def parse(cls, name: str) -> "Name":
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)", name)
        assert match is not None
        return cls(match[1], match[2], match[3])

    def in_gpt2(self) -> str:
        prefix = f"transformer.h.{self.layer}." if self.layer else ""
        return f"{prefix}{_GPT2[self.module]}.{self.field}"

    def stacked(self) -> str:
        """Return the name of routed experts in transformers, which stacks gate and up."""
        stack = "down_proj" if self.field == "down" else "gate_up_proj"
        return f"model.layers.{self.layer}.mlp.experts.{stack}"

    def shared(self, gated: bool) -> str:
        """Return the name in the one MLP of shared experts, which Qwen2 has `gated`."""
        home = "shared_expert" if gated else "shared_experts"
        return f"model.layers.{self.layer}.mlp.{home}.{self.field}_proj.weight"

    def in_llama(self, mixtral: bool = False, expert: int = 0) -> str:
        """Give the names in Llama's layout, where each routed expert has its own."""
        prefix = f"model.layers.{self.layer}." if self.layer else ""
        if self.module == "mlp.experts" and mixtral:
            return (
                f"{prefix}block_sparse_moe.experts.{expert}.{_MIXTRAL_EXPERTS[self.field]}.weight"
            )
        if self.module == "mlp.experts":
            return f"{prefix}mlp.experts.{expert}.{self.field}_proj.weight"
        if self.module == "mlp.router" and mixtral:
            return f"{prefix}block_sparse_moe.gate.weight"
        field = "e_score_correction_bias" if self.field == "bias" else self.field
        return f"{prefix}{_LLAMA[self.module]}.{field}"


def todays_name(key: str) -> str:
    """Return transformers' name for the weight in a file's key; for an expert's, of its stack."""
    key = key.replace(".block_sparse_moe.", ".mlp.")
    key = re.sub(r"\.experts\.[0-9]+\.(down_proj|w2)\.weight$", ".experts.down_proj", key)
    return re.sub(
        r"\.experts\.[0-9]+\.(gate_proj|up_proj|w1|w3)\.weight$", ".experts.gate_up_proj", key
    )
