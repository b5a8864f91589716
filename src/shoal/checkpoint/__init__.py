"""Atomic, checksummed checkpoints that load on any layout."""

from shoal.checkpoint.loading import SavedWeights, load, load_in
from shoal.checkpoint.manifest import Damaged, Manifest
from shoal.checkpoint.saving import Draft, is_checkpoint_file, save
from shoal.checkpoint.tables import Base, read_tables, saved_pages

__all__: list[str] = []
