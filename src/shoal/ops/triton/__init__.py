"""The GPU back end, for half precision. Triton itself is imported at the first launch."""

from shoal.ops.triton._cross_entropy import summarize_logits, to_gradients
from shoal.ops.triton._dropout import KeyedDropout
from shoal.ops.triton._experts import grouped_experts
from shoal.ops.triton._keyed_attention import LARGEST_HEAD, KeyedAttention
from shoal.ops.triton._rms_norm import WIDEST_NORM, RMSNorm
from shoal.ops.triton._rotary import Rotation
from shoal.ops.triton._rows import Collect, Spread

__all__: list[str] = []
