"""The rows of a table in one process: memory, initial values, optimizers and policies."""

from shoal.sparse.table._bags import distinct, pool, shards_of, spread, sum_by_place, unpool
from shoal.sparse.table._forks import watch_forks
from shoal.sparse.table._initializers import parse_initializer
from shoal.sparse.table._optimizers import OPTIMIZERS, SGD, Adagrad, Optimizer
from shoal.sparse.table._policies import Admission, Eviction
from shoal.sparse.table._shard import Shard, compile_kernels
from shoal.sparse.table._spec import Spec
from shoal.sparse.table._store import Absent, Size, Store, Update, summed, total_size

__all__: list[str] = []
