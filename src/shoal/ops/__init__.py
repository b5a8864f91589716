"""Operations: each has a plain torch reference, and a table picks a back end where one applies."""

from shoal.ops._attention import attention
from shoal.ops._back_ends import rounds_products
from shoal.ops._cross_entropy import ClassShare, chunks_of, linear_cross_entropy
from shoal.ops._dropout import dropout
from shoal.ops._expert_weights import GELU, SWIGLU, Activation, ExpertWeights, Formula, Lora
from shoal.ops._experts import Routed, by_formula, grouped_experts, scaled_gradient
from shoal.ops._frozen import is_narrow
from shoal.ops._idle import idle_kernels
from shoal.ops._linear import adapted_linear, linear, low_rank
from shoal.ops._masters import gradient_sum_of, rounded
from shoal.ops._moments import linear_and_moments
from shoal.ops._rms_norm import rms_norm
from shoal.ops._rotary import rotate
from shoal.ops._rows import collect, places_of, spread
from shoal.ops._sequences import Drop, Sequences, pairs_seen
from shoal.ops.numba import IGNORED, Moments

__all__: list[str] = []
