"""Records a pass without gradients, and replays its operators and kernels without its Python.

It is for a CPU what a CUDA graph is for a GPU. Every tensor of the pass keeps its memory, so a
replay reads new inputs from where the old ones lay, and overwrites the old results. A pass that
looks at a value on the host could take another path the next time, and so gives no graph.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.compat.dispatch import EagerDispatchMode, changes_input, may_give_views

Result = TypeVar("Result")
Work = Callable[[], object]

# A pass with more to keep spends little of its time in Python.
_MOST_BYTES = 256 << 20
_HOST_READS = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__"}
_UNFILLED = {"empty", "new_empty", "empty_like", "empty_strided"}
# These write to `out=` as their operators compute. Any other result is copied into its place.
_WITH_OUT: dict[str, Any] = {name: getattr(torch, name) for name in ("add", "mul", "mm", "topk")}


class Graph:
    def __init__(self) -> None:
        self._works: list[Work] = []
        self._kept: list[Tensor] = []
        self._bytes, self._is_broken, self._in_kernel = 0, False, False

    def replay(self) -> None:
        # The operators are those that autocast had chosen.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for work in self._works:
                work()

    def _add(self, work: Work | None, *new: Tensor) -> None:
        self._bytes += sum(tensor.nbytes for tensor in new)
        if self._is_broken or self._bytes > _MOST_BYTES:
            self._break()
        else:
            self._works += [work] if work else []
            self._kept += new

    def _break(self) -> None:
        self._is_broken, self._works, self._kept = True, [], []


class _Recording(threading.local):
    graph: Graph | None = None


_recording = _Recording()


def record(function: Callable[[], Result]) -> tuple[Result, Graph | None]:
    """Call the function. Return its result, and its graph if it can be replayed."""
    graph = _recording.graph = Graph()
    try:
        with _HostReads(graph), _Operators(graph):
            result = function()
    finally:
        _recording.graph = None
    return result, None if graph._is_broken else graph


def is_recording() -> bool:
    return _recording.graph is not None


def launch(work: Work) -> None:
    """Do a kernel's work now, and in each replay. It may call no operator of torch."""
    work()
    if (graph := _recording.graph) is not None:
        graph._add(work)


@contextmanager
def preparing_launches() -> Iterator[None]:
    """Let a recorded pass take tensors' memory, on the promise that only `launch` looks into it."""
    graph = _recording.graph
    assert graph is not None
    before, graph._in_kernel = graph._in_kernel, True
    try:
        yield
    finally:
        graph._in_kernel = before


class _HostReads(TorchFunctionMode):
    """Sees the reads that no operator makes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._graph._in_kernel and getattr(func, "__name__", "") in _HOST_READS:
            self._graph._break()
        return func(*args, **kwargs or {})


class _Operators(EagerDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, graph = func(*args, **(kwargs := kwargs or {})), self._graph
        name, results = func.overloadpacket.__name__, _listed(out)
        if name == "lift_fresh":  # It holds numbers from Python, which the pass may overwrite.
            graph._add(partial(out.copy_, out.clone()), out)
        elif not {Tensor, torch.nn.Parameter}.issuperset(types):
            graph._break()
        elif name == "promote_types" or _gave_views(func, results, args):
            pass
        elif not _is_static(func, args, results):
            graph._break()
        elif changes_input(func):
            graph._add(partial(func, *args, **kwargs))
        elif name in _UNFILLED:
            graph._add(None, out)
        elif name in _WITH_OUT and isinstance(args[0], Tensor):
            graph._add(partial(_WITH_OUT[name], *args, **kwargs, out=out), *results)
        else:
            graph._add(partial(_into, results, partial(func, *args, **kwargs)), *results)
        return out


def _listed(out: Any) -> Sequence[Any]:
    return out if isinstance(out, tuple | list) else (out,)


def _gave_views(operator: Any, results: Sequence[Tensor], args: Any) -> bool:
    return may_give_views(operator) and all(
        out.untyped_storage() is args[0].untyped_storage() for out in results
    )


def _is_static(operator: Any, args: Any, results: Sequence[Any]) -> bool:
    """Return whether it gives only tensors, whose shapes no value decides, and reshapes none."""
    if operator is torch.ops.aten.index.Tensor:
        return all(index is None or index.itemsize > 1 for index in args[1])
    unfit = torch.Tag.dynamic_output_shape, torch.Tag.inplace_view
    return (
        operator.namespace == "aten"
        and all(isinstance(result, Tensor) for result in results)
        and not any(tag in operator.tags for tag in unfit)
    )


def _into(places: Sequence[Tensor], compute: Callable[[], Any]) -> None:
    for place, values in zip(places, _listed(compute()), strict=True):
        place.copy_(values)
