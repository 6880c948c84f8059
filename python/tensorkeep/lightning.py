"""Callbacks and a checkpoint plugin for Lightning."""

from ._lightning_checkpoint import Checkpoint
from ._lightning_io import CheckpointIO
from ._lightning_progress import MemoryWatch, Progress

__all__ = ["Checkpoint", "CheckpointIO", "MemoryWatch", "Progress"]
