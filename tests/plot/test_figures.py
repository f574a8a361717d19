import io

import pytest
import torch
from matplotlib import rc_context
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure

from manifoldnn import Euclidean, Lorentz, Product, Sphere, plot
from manifoldnn.geometry import GEOMETRIES
from manifoldnn.plot import points as points_module
from tests.embedding.graphs import Doubled

RING = torch.stack([torch.arange(30), torch.arange(1, 31) % 30])


def render_svg(figure):
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(text := io.StringIO(), format="svg")
    return text.getvalue()


def get_collections(figure, collection_class):
    return [item for item in figure.axes[0].collections if isinstance(item, collection_class)]


@pytest.mark.parametrize("name", ["euclidean", "mixed", "lorentz", "poincare", "sphere"])
def test_every_node_and_edge_is_drawn_once(name):
    geometry, labels = GEOMETRIES[name](), torch.arange(30) % 3 - 1
    edge_index = torch.cat([RING, RING.flip(0)], dim=1)
    figure = plot.embedding(geometry.lift(torch.randn(30, 2)), geometry, edge_index, labels=labels)
    assert [len(markers.get_offsets()) for markers in get_collections(figure, PathCollection)] == [
        10,
        10,
        10,
    ]
    assert len(get_collections(figure, LineCollection)[0].get_segments()) == 30
    assert ("Poincaré disk" in render_svg(figure)) == (name in ("mixed", "lorentz", "poincare"))


def test_user_text_is_not_parsed_as_markup():
    classes, labels = ["$5 to $10", "_private", r"$\nonsense$"], torch.arange(30) % 3
    figure = plot.embedding(
        torch.randn(30, 3), Euclidean(), labels=labels, classes=classes, title="$a^b$"
    )
    text = render_svg(figure)
    assert all(f">{label}<" in text for label in [*classes, "$a^b$"])


def test_caption_reports_sampling_above_the_limit(monkeypatch):
    monkeypatch.setattr(points_module, "MAX_NODES", 20)
    monkeypatch.setattr(points_module, "MAX_EDGES", 3)
    figure = plot.embedding(Lorentz().lift(torch.randn(30, 2)), Lorentz(), RING)
    assert len(get_collections(figure, PathCollection)[0].get_offsets()) == 20
    assert len(get_collections(figure, LineCollection)[0].get_segments()) == 3
    assert "20 of 30 nodes" in render_svg(figure)


@pytest.mark.parametrize("geometry", [Doubled(), Product(Euclidean(), Sphere(c=1e-8))], ids=repr)
def test_custom_and_product_geometries_keep_planar_distances(geometry):
    tangents = torch.randn(30, 2, dtype=torch.float64)
    figure = plot.embedding(geometry.double().exp0(tangents), geometry, center=4)
    xy = torch.tensor(get_collections(figure, PathCollection)[0].get_offsets().data)
    torch.testing.assert_close(torch.pdist(xy), torch.pdist(tangents))
    assert xy[4].tolist() == [0, 0] and "error 0%" in figure.axes[0].get_xlabel()


def test_training_nodes_are_outlined():
    train_mask = torch.arange(30) % 7 == 0
    figure = plot.embedding(torch.randn(30, 2), Euclidean(), train_mask=train_mask)
    nodes, outlines = get_collections(figure, PathCollection)
    assert outlines.get_offsets().tolist() == nodes.get_offsets()[train_mask].tolist()
    assert "training nodes" in render_svg(figure)


@pytest.mark.parametrize("class_name", ["short", "W" * 30])
def test_legend_fits_in_the_figure(class_name):
    points, labels = Lorentz().lift(torch.randn(30, 2)), torch.zeros(30, dtype=torch.long)
    figure = plot.embedding(
        points, Lorentz(), labels=labels, classes=[class_name], train_mask=labels == 0
    )
    figure.draw_without_rendering()
    assert figure.axes[0].get_legend().get_window_extent().x1 <= figure.bbox.x1


def test_only_the_given_axes_are_drawn_on():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    labels = torch.arange(30) % 2
    assert plot.embedding(torch.randn(30, 2), Euclidean(), RING, labels=labels, ax=right) is figure
    assert right.collections and not left.collections and not figure.legends and not figure.texts


def test_regression_targets_get_a_color_scale():
    figure = plot.embedding(torch.randn(30, 2), Euclidean(), labels=torch.linspace(-2, 5, 30))
    assert figure.axes[1].get_ylim() == (-2, 5)


def test_many_classes_share_one_legend_entry():
    figure = plot.embedding(torch.randn(30, 2), Euclidean(), labels=torch.arange(30))
    names = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert len(names) == 10 and names[-1] == "other"


def test_non_finite_points_are_rejected():
    with pytest.raises(ValueError, match="finite"):
        plot.embedding(torch.full((3, 2), torch.nan), Euclidean())


@pytest.mark.parametrize("scores", [[], [0.2, 0.9, 0.8]])
def test_curves_mark_the_best_epoch(scores):
    history = {"metric": "accuracy", "train_loss": [3, 2, 1], "best_epoch": 2}
    figure = plot.curves(history | {"val_loss": scores, "val_score": scores})
    assert len(figure.axes) == (2 if scores else 1)
    assert list(figure.axes[0].lines[0].get_ydata()) == [3, 2, 1]
    assert list(figure.axes[-1].lines[-1].get_xdata()) == [2, 2]


def test_comparison_shows_intervals_and_the_verdict():
    families = ["lorentz", "euclidean"]
    result = {
        "data": "$cost$",
        "task": "node",
        "metric": "accuracy",
        "confidence": 0.95,
        "verdict": "No clear winner",
        "chosen": dict.fromkeys(families),
        "candidates": [{"family": f, "name": "gcn", "test": {"accuracy": [0.5]}} for f in families],
        "differences": [
            {"family": "lorentz", "reference": "euclidean", "mean": 0.25, "interval": [-0.25, 0.75]}
        ],
    }
    figure = plot.comparison(result)
    assert list(figure.axes[1].lines[-1].get_xdata()) == [-0.25, 0.75]
    assert "No clear winner" in render_svg(figure) and ">$cost$: node task<" in render_svg(figure)
