import torch

from manifoldnn import Lorentz, RadialGeometry, register_geometry


def compute_gamma(row):
    return torch.rsqrt(torch.clamp(1 - row.c * row.squared_norm, min=row.eps))


@register_geometry("radial-klein")
class RadialKlein(RadialGeometry):
    hyperbolic = True
    lift_formula = staticmethod(lambda row: torch.rsqrt(1 + row.c * row.squared_norm))
    lower_formula = staticmethod(compute_gamma)

    @staticmethod
    def embed_formula(row):
        return compute_gamma(row) * torch.rsqrt(row.c), compute_gamma(row)

    @staticmethod
    def project_formula(row):
        return torch.rsqrt(row.c) / torch.where(row.head > 0, row.head, 1.0)

    def dist(self, x, y):
        return Lorentz().dist(self.to_hyperboloid(x), self.to_hyperboloid(y)).to(x) / self.c.sqrt()

    def to_hyperboloid(self, x):
        return self.embed(x).double() * self.c.sqrt()
