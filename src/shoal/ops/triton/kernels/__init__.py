"""The programs that run on the GPU. The modules beside this package shape their arguments."""

from shoal.ops.triton.kernels.attention import attend, attend_back_to_keys, attend_back_to_queries
from shoal.ops.triton.kernels.cross_entropy import summarize, to_gradients
from shoal.ops.triton.kernels.dropout import drop
from shoal.ops.triton.kernels.experts import (
    down_projection_backward,
    grouped_matmul,
    up_projection,
    weight_gradient,
)
from shoal.ops.triton.kernels.quantized import decode
from shoal.ops.triton.kernels.rms_norm import rms_norm, rms_norm_backward
from shoal.ops.triton.kernels.rotary import rotate
from shoal.ops.triton.kernels.rows import list_tiles, place_routes, rank_routes, sum_rows

__all__: list[str] = []
