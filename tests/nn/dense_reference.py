"""Each geometry's textbook formulas in float64. None of them calls the library."""

import torch
import torch.nn.functional as F

from manifoldnn import Lorentz, Mixed, Poincare, Product, Sphere

C = 0.6
SQRT_C = C**0.5


def compute_norm(v):
    return v.norm(dim=-1, keepdim=True)


def compute_minkowski_product(x, y):
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


class Reference:
    def embed(self, x):
        return x

    def readout(self, x):
        return self.lower(x)

    def shift(self, x, bias):
        return self.lift(self.lower(x) + bias)

    def place(self, v, bias):
        return self.lift(v + bias)

    def apply_linear(self, linear, x):
        return self.apply_matrix(linear, self.embed(x))

    def apply_matrix(self, linear, vectors):
        v = vectors @ linear.weight.T
        return self.lift(v) if linear.bias is None else self.place(v, linear.bias)

    def aggregate(self, matrix, x):
        return self.project(matrix @ self.embed(x))

    def add(self, *points):
        return self.project(sum(map(self.embed, points)))


class LorentzReference(Reference):
    geometry = Lorentz(C)

    def lift(self, v):
        return torch.cat([(1 / C + compute_norm(v) ** 2).sqrt(), v], -1)

    def lower(self, x):
        return x[..., 1:]

    def project(self, s):
        s = torch.where((s == 0).all(-1, keepdim=True), self.lift(0 * s[..., 1:]), s)
        return s / (-C * compute_minkowski_product(s, s)).sqrt()[..., None]

    def dist(self, x, y):
        return (-C * compute_minkowski_product(x, y)).clamp_min(1).acosh() / SQRT_C

    def exp0(self, v):
        return self.lift(F.normalize(v, dim=-1) * (SQRT_C * compute_norm(v)).sinh() / SQRT_C)

    def log0(self, x):
        return F.normalize(x[..., 1:], dim=-1) * (SQRT_C * x[..., :1]).acosh() / SQRT_C


class MixedReference(LorentzReference):
    geometry = Mixed(C)

    def project(self, s):
        return s

    def shift(self, x, bias):
        return x + F.pad(bias, (1, 0))


class PoincareReference(Reference):
    geometry = Poincare(C)

    def lift(self, v):
        return F.normalize(v, dim=-1) * (SQRT_C * compute_norm(v)).tanh() / SQRT_C

    def lower(self, x):
        return F.normalize(x, dim=-1) * (SQRT_C * compute_norm(x)).atanh() / SQRT_C

    embed, project = lower, lift

    def add_mobius(self, x, y):
        xy, xx, yy = (C * (a * b).sum(-1, keepdim=True) for a, b in [(x, y), (x, x), (y, y)])
        return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)

    def shift(self, x, bias):
        return self.add_mobius(x, self.lift(bias))

    def place(self, v, bias):
        return self.shift(self.lift(v), bias)

    def dist(self, x, y):
        return 2 * (SQRT_C * self.add_mobius(-x, y).norm(dim=-1)).atanh() / SQRT_C


class SphereReference(Reference):
    geometry = Sphere(C)

    def lift(self, v):
        angle = SQRT_C * compute_norm(v)
        return torch.cat([angle.cos(), F.normalize(v, dim=-1) * angle.sin()], -1) / SQRT_C

    def lower(self, x):
        angle = torch.atan2(compute_norm(x[..., 1:]), x[..., :1])
        return F.normalize(x[..., 1:], dim=-1) * angle / SQRT_C

    def readout(self, x):
        return x[..., 1:]

    def project(self, s):
        s = torch.where((s == 0).all(-1, keepdim=True), self.lift(0 * s[..., 1:]), s)
        return F.normalize(s, dim=-1) / SQRT_C

    def dist(self, x, y):
        return (C * (x * y).sum(-1)).clamp(-1, 1).acos() / SQRT_C


class ProductReference(Reference):
    """Lorentz x Sphere x Poincare, each with a third of the dimensions."""

    geometry = Product(Lorentz(C), Sphere(C), Poincare(C))
    factors = LorentzReference(), SphereReference(), PoincareReference()

    def apply_factors(self, method, *tensors):
        def split_columns(x):
            dimension, extra_columns = divmod(x.size(-1), 3)
            width = dimension + extra_columns // 2
            return x.split([width, width, dimension], -1)

        arguments = zip(self.factors, *map(split_columns, tensors), strict=True)
        return [getattr(factor, method)(*parts) for factor, *parts in arguments]

    def lift(self, v):
        return torch.cat(self.apply_factors("lift", v), -1)

    def lower(self, x):
        return torch.cat(self.apply_factors("lower", x), -1)

    def embed(self, x):
        return torch.cat(self.apply_factors("embed", x), -1)

    def project(self, s):
        return torch.cat(self.apply_factors("project", s), -1)

    def readout(self, x):
        return torch.cat(self.apply_factors("readout", x), -1)

    def shift(self, x, bias):
        return torch.cat(self.apply_factors("shift", x, bias), -1)

    def place(self, v, bias):
        return torch.cat(self.apply_factors("place", v, bias), -1)

    def dist(self, x, y):
        return torch.stack(self.apply_factors("dist", x, y)).norm(dim=0)


REFERENCES = {
    "mixed": MixedReference(),
    "lorentz": LorentzReference(),
    "poincare": PoincareReference(),
    "sphere": SphereReference(),
    "product": ProductReference(),
}
