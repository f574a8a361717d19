"""A minimal custom geometry with constructor arguments and an optional parameter."""

import torch

from manifoldnn import Geometry


class Scaled(Geometry):
    def __init__(self, factor=2.0, learnable=False, **options):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor)) if learnable else factor
        self.options = options

    def lift(self, v):
        return v * self.factor

    def lower(self, x):
        return x / self.factor
