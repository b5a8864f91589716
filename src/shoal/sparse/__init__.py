"""Embedding tables without a fixed size, in this process or on parameter servers."""

from shoal.sparse.modules import Embedding, EmbeddingBag, flush, step, zero_grad
from shoal.sparse.service.client import Servers
from shoal.sparse.storage.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad, WideAdagrad
from shoal.sparse.storage.policies import Admission, Eviction
from shoal.sparse.table import Mode, Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Admission",
    "Embedding",
    "EmbeddingBag",
    "Eviction",
    "RowwiseAdagrad",
    "Servers",
    "Table",
    "WideAdagrad",
    "flush",
    "step",
    "zero_grad",
]
