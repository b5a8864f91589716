"""The GPU back end, for half precision. Triton itself is imported at the first launch."""

from shoal.ops.triton.cross_entropy import summarize_logits, to_gradients
from shoal.ops.triton.dropout import KeyedDropout
from shoal.ops.triton.experts import grouped_experts
from shoal.ops.triton.keyed_attention import LARGEST_HEAD, KeyedAttention
from shoal.ops.triton.quantized import decode
from shoal.ops.triton.rms_norm import WIDEST_NORM, RMSNorm
from shoal.ops.triton.rotary import Rotation
from shoal.ops.triton.rows import Collect, Spread

__all__: list[str] = []
