"""The CPU back end: compiled loops on torch's own threads."""

from shoal.ops.numba.attention import FusedAttention
from shoal.ops.numba.bfloat import HAS_MATRIX_UNIT
from shoal.ops.numba.cached_attention import FusedCachedAttention
from shoal.ops.numba.cross_entropy import IGNORED, FusedCrossEntropy
from shoal.ops.numba.dropout import FIRST_ROUND, SECOND_ROUND, STRIDE, FusedDropout
from shoal.ops.numba.experts import FusedExperts
from shoal.ops.numba.linear import FusedLinear
from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.moments import FusedMoments, Moments
from shoal.ops.numba.quantized import nearest_nf4
from shoal.ops.numba.rms_norm import FusedRMSNorm
from shoal.ops.numba.rotary import FusedRotation
from shoal.ops.numba.runtime import Array, array, kernel, lean_kernel, run_parts, split
from shoal.ops.numba.softmax import softmax_rows
from shoal.ops.numba.words import (
    AHEAD,
    MISS_WORK,
    lowest_bit,
    mix,
    next_uniform,
    permute,
    pointer_like,
    prefetch,
    scaled,
    uniforms,
    word_at,
)

__all__: list[str] = []
