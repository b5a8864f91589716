"""Operations: each has a plain torch reference, and a table picks a back end where one applies."""

from shoal.ops.ahead import compile_ahead
from shoal.ops.attend import attention
from shoal.ops.attend_cached import Cursor, cached_attention
from shoal.ops.backends import uses_bf16_matmul
from shoal.ops.cross_entropy import ClassShare, chunks_of, linear_cross_entropy
from shoal.ops.expert_weights import GELU, SWIGLU, Activation, ExpertWeights, Formula, Lora
from shoal.ops.experts import Routed, by_formula, grouped_experts
from shoal.ops.frozen import E8M0, FP32, NF4, Format, FrozenWeight, Weight, as_frozen
from shoal.ops.graph import Graph, record
from shoal.ops.idle import idle_kernels
from shoal.ops.keyed_dropout import dropout
from shoal.ops.masters import gradient_sum_of, rounded
from shoal.ops.matmuls import adapted_linear, linear, low_rank
from shoal.ops.moments import linear_and_moments
from shoal.ops.norms import rms_norm
from shoal.ops.numba import IGNORED, Moments
from shoal.ops.quantize import PACKINGS, decode, pack_codes, pack_scales
from shoal.ops.rotary import rotate
from shoal.ops.rows import collect, places_of, spread
from shoal.ops.sequences import Drop, Sequences, pairs_seen
from shoal.ops.softmax import softmax_

__all__: list[str] = []
