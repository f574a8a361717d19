import pytest
import torch

from manifoldnn import Lorentz, Poincare
from manifoldnn.plot import to_disk
from manifoldnn.plot.disk import compute_distance_error, sample_geodesics


def lift_space(space):
    return torch.cat([(1 + space.square().sum(1, keepdim=True)).sqrt(), space], dim=1)


def compute_hyperboloid_distances(points):
    products = points[:, :1] @ points[:, :1].T - points[:, 1:] @ points[:, 1:].T
    return products.clamp(min=1).acosh()


def compute_disk_distance(a, b):
    denominator = (1 - a.square().sum(-1)) * (1 - b.square().sum(-1))
    return (1 + 2 * (a - b).square().sum(-1) / denominator).acosh()


@pytest.mark.parametrize(("dimensions", "tolerance"), [(1, 1e-5), (2, 1e-5), (16, 0.05)])
def test_points_of_a_plane_keep_their_distances(dimensions, tolerance):
    rank = min(dimensions, 2)
    basis = torch.linalg.qr(torch.randn(dimensions, rank, dtype=torch.float64)).Q
    points = lift_space((3 * torch.randn(50, rank, dtype=torch.float64) + 4) @ basis.T)
    disk = to_disk(points)
    errors = compute_disk_distance(disk[:, None], disk) - compute_hyperboloid_distances(points)
    assert errors.abs().max() < tolerance


def test_points_in_one_quadrant_are_spread_around_the_origin():
    disk = to_disk(lift_space(torch.rand(200, 2, dtype=torch.float64) + 2))
    assert len((disk > 0).unique(dim=0)) == 4


def test_reduction_keeps_distances_better_than_projection():
    points = Lorentz().exp0(0.5 * torch.randn(100, 8, dtype=torch.float64))
    space = points[:, 1:] @ torch.linalg.svd(points[:, 1:]).Vh[:2].T
    projected = space / (1 + lift_space(space)[:, :1])
    disk, expected = to_disk(points), compute_hyperboloid_distances(points)
    fitted_error, projected_error = (
        (compute_disk_distance(d[:, None], d) - expected).norm() for d in (disk, projected)
    )
    assert fitted_error < 0.7 * projected_error
    error = compute_distance_error(Lorentz(), points, Poincare(), disk)
    assert error == pytest.approx(float(fitted_error / expected.norm()), rel=0.05)


@pytest.mark.parametrize("point_count", [1, 5])
def test_coincident_points_map_to_the_origin(point_count):
    assert to_disk(lift_space(torch.ones(point_count, 4))).abs().max() < 1e-3


def test_edges_are_shortest_paths():
    start, end = torch.rand(2, 20, 2, dtype=torch.float64) * 1.4 - 0.7
    path = sample_geodesics(start, end)
    torch.testing.assert_close(path[:, [0, -1]], torch.stack([start, end], dim=1))
    length = compute_disk_distance(path[:, 1:], path[:, :-1]).sum(1)
    torch.testing.assert_close(length, compute_disk_distance(start, end))


@pytest.mark.parametrize("dimensions", [2, 5])
def test_center_maps_to_the_origin(dimensions):
    points = lift_space(torch.randn(20, dimensions, dtype=torch.float64) + 3)
    assert to_disk(points, center=7)[7].abs().max() < 1e-9
