"""Optimizers that update all parameters in a few launches. Those that torch has are subclasses of its own."""

from ._family import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lamb, Lion, NAdam, RAdam, RMSprop
from ._rule import rule

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "Lion", "NAdam", "RAdam", "RMSprop", "rule"]
