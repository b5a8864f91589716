"""The CPU back end: compiled loops on torch's own threads."""

from shoal.ops.numba._attention import FusedAttention
from shoal.ops.numba._bfloat import HAS_MATRIX_UNIT
from shoal.ops.numba._cross_entropy import IGNORED, FusedCrossEntropy
from shoal.ops.numba._dropout import FIRST_ROUND, SECOND_ROUND, STRIDE, FusedDropout
from shoal.ops.numba._experts import FusedExperts, sort_by_expert
from shoal.ops.numba._linear import FusedLinear
from shoal.ops.numba._matmul import matmul
from shoal.ops.numba._moments import FusedMoments, Moments
from shoal.ops.numba._rms_norm import FusedRMSNorm
from shoal.ops.numba._rotary import FusedRotation
from shoal.ops.numba._runtime import Array, array, kernel, lean_kernel, run_parts, split
from shoal.ops.numba._words import (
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
