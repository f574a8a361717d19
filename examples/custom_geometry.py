"""Test the Klein model from a plug-in file, then train, save, reload and plot a model in it."""

import tempfile
from pathlib import Path

from manifoldnn import Product, Sphere, plot
from manifoldnn.data import load
from manifoldnn.nn import GCNConv
from manifoldnn.registry import load_plugin
from manifoldnn.tasks import Model, train
from manifoldnn.testing import check_geometry, check_layer

Klein = load_plugin(Path(__file__).parent / "klein_plugin" / "klein.py").Klein
output_directory = Path(tempfile.mkdtemp())

check_geometry(Klein(c=2.0), max_examples=10)
check_layer(GCNConv(3, 4, geometry=Klein()), max_examples=5)

graph = load("karate")
geometries = [Product(Klein(), Sphere()), Klein(c=2.0)]
model = train(graph, conv="gcn", geometry=geometries, epochs=50)
model.save(output_directory / "klein.model")

model = Model.load(output_directory / "klein.model")
figure = plot.embedding(model.embed(graph), model.geometry, graph.data.edge_index)
figure.savefig(output_directory / "klein.png")
print(f"{model.geometry}: {model.scores}. The model and its plot are in {output_directory}.")
