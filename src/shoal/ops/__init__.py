"""Operations: each has a plain torch reference, and picks a back end where one applies."""

from shoal.ops._attention import causal_attention
from shoal.ops._back_ends import rounds_products
from shoal.ops._cross_entropy import ClassShare, chunks_of, linear_cross_entropy
from shoal.ops._dropout import dropout
from shoal.ops._experts import Unusual, apply_experts, in_dtype
from shoal.ops._idle import idle_kernels
from shoal.ops._linear import linear
from shoal.ops._moments import linear_and_moments
from shoal.ops._packed_attention import Lengths, packed_attention
from shoal.ops._rms_norm import rms_norm
from shoal.ops._rotary import rotate
from shoal.ops._rows import collect, places_of, spread
from shoal.ops.numba import IGNORED, Drop, ExpertWeights, Moments

__all__: list[str] = []
