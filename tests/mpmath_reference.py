"""Hyperbolic formulas in 60-digit arithmetic, on the space parts of stored points."""

import mpmath
import torch
import torch.nn.functional as F

mp = mpmath.mp.clone()
mp.dps = 60


def to_exact_point(x, c=1):
    space = [mp.mpf(value) for value in x[1:].tolist()]
    return mp.matrix([mp.sqrt(1 / mp.mpf(c) + mp.fdot(space, space)), *space])


def inner(x, y):
    return mp.fdot(x[1:], y[1:]) - x[0] * y[0]


def dist(x, y, c=1):
    return mp.acosh(max(-c * inner(x, y), 1)) / mp.sqrt(c)


def dist_gradient(x, y, c=1):
    """Return the gradient of `dist` with respect to the space part of x."""
    sinh = mp.sqrt((c * inner(x, y)) ** 2 - 1)
    return to_tensor((x * (y[0] / x[0]) - y) * (mp.sqrt(c) / sinh))[1:]


def compute_centroid(total, c=1):
    return total / mp.sqrt(-c * inner(total, total))


def logmap(x, y, c=1):
    tangent = y + x * (c * inner(x, y))
    return tangent * (dist(x, y, c) / mp.sqrt(inner(tangent, tangent)))


def to_tensor(vector):
    return torch.tensor([float(value) for value in vector], dtype=torch.float64)


def sample_cluster(radius, separation, count, channels=3, c=1.0, radial=False):
    """Float32 points: one at `radius` (in units of 1/sqrt(c)), the rest `separation` from it."""
    direction = F.normalize(torch.randn(channels, dtype=torch.float64), dim=0)
    steps = F.normalize(torch.randn(count, channels, dtype=torch.float64))
    if radial:
        steps = steps[:, :1].sign() * direction
    r, d = torch.tensor([radius, separation], dtype=torch.float64)
    transported = steps + (r.cosh() - 1) * (steps @ direction)[:, None] * direction
    space = d.cosh() * r.sinh() * direction + d.sinh() * transported
    space[0] = r.sinh() * direction
    space = (space / c**0.5).float().double()
    return torch.cat([(1 / c + space.square().sum(1, keepdim=True)).sqrt(), space], 1).float()
