"""Classify the members of Zachary's karate club, save the model, and plot its embedding."""

import tempfile
from pathlib import Path

from torch_geometric.datasets import KarateClub

from manifoldnn import plot
from manifoldnn.tasks import Model, train

data = KarateClub()[0]
output_directory = Path(tempfile.mkdtemp(prefix="karate-"))

# Four members are labeled for training. The other thirty are the test set.
path = output_directory / "karate.model"
model = train(data, "node", conv="gcn", geometry="lorentz", epochs=50, out=path)
print(f"test accuracy: {model.scores['test']['accuracy']:.2f}")

model = Model.load(path)
print(model.predict(data).head())

figure = plot.embedding(model.embed(data), model.geometry, data.edge_index, labels=data.y)
figure.savefig(output_directory / "karate.png")
print(f"The model and its figure are in {output_directory}")
