"""Trains a network with one call a direction, as one autograd node or a few."""

from atrous._training.dropout import Mask
from atrous._training.trainer import Change, Trainer, may_train
from atrous._training.weight_norm import WeightNorm, normalized_weights

__all__ = ["Change", "Mask", "Trainer", "WeightNorm", "may_train", "normalized_weights"]
