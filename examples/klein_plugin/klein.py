import torch

from manifoldnn import Geometry, Lorentz, register_geometry


@register_geometry("klein")
class Klein(Geometry):
    def __init__(self, c=1.0):
        super().__init__()
        self.c, self.hyperbolic = c, True

    def lift(self, v):
        return v * (1 + self.c * v.square().sum(-1, keepdim=True)).rsqrt()

    def lower(self, x):
        return self.embed(x)[..., 1:]

    def embed(self, x):  # To the hyperboloid.
        gap = (1 - self.c * x.square().sum(-1, keepdim=True)).clamp_min(torch.finfo(x.dtype).eps)
        return torch.nn.functional.pad(x, (1, 0), value=self.c**-0.5) * gap.rsqrt()

    def project(self, s):  # The Einstein midpoint. An empty sum gives the origin.
        return s[..., 1:] / (self.c**0.5 * s[..., :1].masked_fill(s[..., :1] == 0, torch.inf))

    def dist(self, x, y):
        return Lorentz(self.c).dist(self.embed(x), self.embed(y))

    def to_hyperboloid(self, x):
        return self.embed(x.double()) * self.c**0.5
