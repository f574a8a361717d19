"""A plug-in with a geometry that has a learned parameter, and a template."""

import torch

from manifoldnn import Geometry, register_conv, register_geometry
from manifoldnn.nn import GraphConv


@register_geometry("warped")
class Warped(Geometry):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(scale))

    def lift(self, v):
        return (v * self.scale).asinh()

    def lower(self, x):
        return x.sinh() / self.scale


@register_conv("mean")
class MeanConv(GraphConv):
    def __init__(self, in_channels, out_channels, **kwargs):
        super().__init__(in_channels, out_channels, aggr="mean", **kwargs)
