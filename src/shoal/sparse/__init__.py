"""Embedding tables without a fixed size, in this process or on parameter servers."""

from shoal.sparse._modules import Embedding, EmbeddingBag, flush, step, zero_grad
from shoal.sparse._table import Mode, Table
from shoal.sparse.service._client import Servers
from shoal.sparse.table._optimizers import SGD, Adagrad, Adam, RowwiseAdagrad, WideAdagrad
from shoal.sparse.table._policies import Admission, Eviction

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
