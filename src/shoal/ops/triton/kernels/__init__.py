"""The programs that run on the card. The modules beside this package shape their arguments."""

from shoal.ops.triton.kernels._attention import attend, attend_back_to_keys, attend_back_to_queries
from shoal.ops.triton.kernels._cross_entropy import summarize, to_gradients
from shoal.ops.triton.kernels._dropout import drop
from shoal.ops.triton.kernels._experts import narrow, stack_gradient, widen, widen_back
from shoal.ops.triton.kernels._rows import place_routes, rank_routes, sum_rows

__all__: list[str] = []
