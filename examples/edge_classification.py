"""Classify ratings as positive or negative, where one trader in five is fraudulent."""

import torch
from torch_geometric.data import Data

from manifoldnn.tasks import train

torch.manual_seed(0)
is_fraudulent = torch.rand(200) < 0.2
edge_index = torch.randint(200, (2, 3000))
is_positive = is_fraudulent[edge_index[1]] == (torch.rand(3000) < 0.05)
data = Data(edge_index=edge_index, edge_y=is_positive.long(), num_nodes=200)

# There are no features, so the search tries learned node vectors and counts of ratings.
model = train(data, "edge", geometry="lorentz", epochs=32)
print(f"test macro F1: {model.scores['test']['macro_f1']:.2f}")

fraudulent, honest = int(is_fraudulent.nonzero()[0]), int((~is_fraudulent).nonzero()[0])
print(model.predict(data, [(honest, fraudulent), (fraudulent, honest)]))
