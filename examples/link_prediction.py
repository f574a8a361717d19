"""Predict the links of a random geometric graph in the hyperbolic plane."""

import torch
from torch_geometric.data import Data

from manifoldnn import Lorentz
from manifoldnn.tasks import train

torch.manual_seed(0)
plane, positions = Lorentz(), 1.5 * torch.randn(300, 2)
points = plane.exp0(positions)
is_edge = (plane.pair_dist(points, points) < 1).fill_diagonal_(False)
data = Data(x=positions + 0.3 * torch.randn(300, 2), edge_index=is_edge.nonzero().T)

model = train(data, "link", geometry="lorentz", hidden=16, epochs=40, search=False)
for metric in ("recall@10", "ndcg@20", "roc_auc"):
    print(f"test {metric}: {model.scores['test'][metric]:.2f}")

print("The most probable missing links:")
print(model.predict(data, top=1).nlargest(5, "probability"))
print("Two given pairs:")
print(model.predict(data, [(0, 1), (2, 3)]))
