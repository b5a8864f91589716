"""The rows of a table in one process: memory, initial values, optimizers and policies."""

from shoal.sparse.storage.bags import distinct, pool, shards_of, spread, sum_by_place, unpool
from shoal.sparse.storage.forks import watch_forks
from shoal.sparse.storage.initializers import parse_initializer
from shoal.sparse.storage.optimizers import OPTIMIZERS, SGD, Adagrad, Optimizer
from shoal.sparse.storage.policies import Admission, Eviction
from shoal.sparse.storage.shard import Shard, compile_kernels
from shoal.sparse.storage.spec import Spec
from shoal.sparse.storage.store import Absent, Size, Store, Update, summed, total_size

__all__: list[str] = []
