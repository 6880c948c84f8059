"""The smallest of PyTorch's tensors and state dicts."""

from collections import OrderedDict

import torch


def full(value, *shape):
    return torch.full(shape or (2,), float(value))


def weights(value, **shapes):
    return OrderedDict((f"{name}.weight", full(value, *shape)) for name, shape in (shapes or {"fc": (2,)}).items())
