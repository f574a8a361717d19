"""Float32 precision by radius, and the speed of distance and the maps, beside geoopt."""

import math

import geoopt
import torch

from benchmarks.harness import print_header, print_row, time_workloads
from manifoldnn import Lorentz
from tests import mpmath_reference as exact

GEOMETRY, GEOOPT = Lorentz(), geoopt.Lorentz()


def format_max_error(errors):
    errors = [float(error) for error in errors]
    return f"{max(errors):.0e}" if all(map(math.isfinite, errors)) else "not finite"


def compute_pair_errors(dist, pairs):
    """Relative errors of the distance, and of its gradient by the first point's space part."""
    values, gradients = [], []
    for x, y in pairs:
        space, (a, b) = x[1:].clone().requires_grad_(), map(exact.to_exact_point, (x, y))
        actual, expected = dist(GEOMETRY.lift(space), y), exact.dist_gradient(a, b)
        values.append(abs(actual.item() / exact.dist(a, b) - 1))
        gradients.append(
            (torch.autograd.grad(actual, space)[0] - expected).norm() / expected.norm()
        )
    return format_max_error(values), format_max_error(gradients)


def compute_textbook_centroid(x):
    total = x.sum(0)
    return total / GEOOPT.inner(None, total).abs().clamp_min(1e-8).sqrt()


def compute_centroid(x):
    members = torch.arange(len(x))
    return GEOMETRY.aggregate(x, torch.stack([members, 0 * members]))[0]


def compute_centroid_error(centroid, clouds):
    expected = (
        exact.compute_centroid(sum(map(exact.to_exact_point, x[1:]), exact.to_exact_point(x[0])))
        for x in clouds
    )
    actual = (exact.to_exact_point(centroid(x)) for x in clouds)
    return format_max_error(map(exact.dist, actual, expected, strict=True))


def print_precision():
    columns = "distance", "gradient", "geoopt's distance", "geoopt's gradient"
    print_header("radius", *columns, "centroid", "textbook centroid", "storage limit")
    for radius in 0, 1, 3, 5, 7, 9, 12, 15:
        clouds = [
            exact.sample_cluster(radius, d, 8, 8)
            for d in (1e-6, 1e-4, 1e-2, 1, 10)
            for _ in range(4)
        ]
        pairs = [(x[0], y) for x in clouds for y in x[1:] if not torch.equal(x[0], y)]
        print_row(
            radius,
            *compute_pair_errors(GEOMETRY.dist, pairs),
            *compute_pair_errors(GEOOPT.dist, pairs),
            *(
                compute_centroid_error(centroid, clouds)
                for centroid in (compute_centroid, compute_textbook_centroid)
            ),
            format_max_error([2**-24 * math.cosh(radius)]),
        )


def print_speed(device):
    manifold, reference = GEOMETRY.manifold, geoopt.Lorentz().to(device)
    x, y = GEOMETRY.lift(torch.randn(2, 20_000, 64, device=device) / 8)
    u, at_origin = manifold.logmap(x, y), manifold.logmap0(y)
    calls = {
        "dist": (x, y),
        "expmap0": (at_origin,),
        "logmap0": (x,),
        "expmap": (x, u),
        "logmap": (x, y),
        "transp": (x, y, u),
    }

    def create_workload(function, arguments):
        leaves = [argument.clone().requires_grad_() for argument in arguments]
        return lambda: torch.autograd.grad(function(*leaves).sum(), leaves)

    print_header("ms, forward and backward", "manifoldnn", "geoopt, float32", "geoopt, float64")
    for name, arguments in calls.items():
        workloads = {
            "manifoldnn": create_workload(getattr(manifold, name), arguments),
            "float32": create_workload(getattr(reference, name), arguments),
            "float64": create_workload(
                getattr(reference, name), [argument.double() for argument in arguments]
            ),
        }
        print_row(name, *time_workloads(workloads, device).values())


def run_suite(options):
    print_precision()
    print_speed(options.device)
