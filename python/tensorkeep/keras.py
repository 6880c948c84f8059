"""Callbacks and model files for Keras 3 and tf-keras."""

from ._keras_callbacks import Checkpoint, MemoryWatch, Progress
from ._keras_files import clipped_relu, load, reset, save

__all__ = ["Checkpoint", "MemoryWatch", "Progress", "clipped_relu", "load", "reset", "save"]
