"""Atomic, checksummed checkpoints that load on any layout."""

from shoal.checkpoint._load import SavedWeights, load, load_in
from shoal.checkpoint._manifest import Damaged, Manifest
from shoal.checkpoint._save import Draft, is_checkpoint_file, save
from shoal.checkpoint._tables import Base, read_tables, saved_pages

__all__: list[str] = []
