"""Atomic, checksummed checkpoints that load on any layout."""

from shoal.checkpoint._durable import flush, write_atomically
from shoal.checkpoint._load import SavedWeights, load, load_in
from shoal.checkpoint._manifest import Damaged, Manifest
from shoal.checkpoint._save import Draft, save

__all__: list[str] = []
