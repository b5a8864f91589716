"""How long a step's matmuls would take at the best speed that the devices reach."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.distributed import Mesh, gather_json
from shoal.nn import Linear
from shoal.ops import linear
from shoal.parallel import recomputing
from shoal.training.model import weight_dtype
from shoal.training.run_spec import RunSpec

_LONG_ENOUGH_SECONDS = 0.004
_rates: dict[tuple[Any, ...], float] = {}


@torch.no_grad()
def _best_rate(matmul: Callable[[Tensor, Tensor], Tensor], spec: RunSpec, mesh: Mesh) -> float:
    """Measure multiplications a second, on a square matmul that is large enough to be timed."""

    def seconds() -> float:
        began = time.perf_counter()
        with spec.config.autocast(spec.device):
            float(matmul(x, x)[0, 0])
        return time.perf_counter() - began

    for size in (128 << doubling for doubling in range(7)):
        x = torch.full((size, size), 1 / size, dtype=weight_dtype(spec.config), device=mesh.device)
        if (best := min(seconds() for _ in range(4))) > _LONG_ENOUGH_SECONDS:
            break
    return size**3 / best


class MFU:
    def __init__(self, spec: RunSpec, model: nn.Module, mesh: Mesh) -> None:
        self._spec, self._model, self._mesh = spec, model, mesh
        # Hooks would be compiled into the graphs, and stay there.
        self.seconds: float | None = 0.0 if spec.config.compile else None

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count a step's work. Only an attempt's first is counted: hooks would slow the others."""
        if self.seconds is not None:
            yield
            return
        counts = [0]

        def count(module: Any, arguments: tuple[Any, ...], output: Any) -> None:
            if not recomputing() and arguments:
                # Backward makes two matmuls of each, or one if the weights are frozen.
                own = [p.requires_grad for p in module.parameters(recurse=False)]
                times = 3 if any(own) or not own else 2
                counts.append(times * _multiplications(module, arguments, output))

        with ExitStack() as stack:
            for module in self._model.modules():
                if isinstance(module, _COUNTED) or hasattr(module, "_multiplications"):
                    stack.enter_context(module.register_forward_hook(count))
            yield
        done, rates = zip(
            *gather_json([sum(counts), self._rate()], self._mesh.group()), strict=True
        )
        self.seconds = sum(done) / sum(rates)

    def _rate(self) -> float:
        ours = any(isinstance(module, Linear) for module in self._model.modules())
        key = self._mesh.device, self._spec.config.precision, ours, torch.get_num_threads()
        if key not in _rates:
            matmuls = (F.linear, linear) if ours else (F.linear,)
            _rates[key] = max(_best_rate(matmul, self._spec, self._mesh) for matmul in matmuls)
        return _rates[key]


_COUNTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _multiplications(module: Any, arguments: tuple[Any, ...], output: Any) -> int:
    if hasattr(module, "_multiplications"):
        return module._multiplications(*arguments)
    if isinstance(module, nn.Linear):
        return math.prod(arguments[0].shape[:-1]) * module.weight.numel()
    return len(output) * math.prod(output.shape[2:]) * module.weight.numel()
