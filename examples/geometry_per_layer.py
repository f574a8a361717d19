"""Give each layer its own geometry, and learn a curvature, in a plain PyTorch loop."""

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub

from manifoldnn import Euclidean, Lorentz, Mixed
from manifoldnn.models import GNN

torch.manual_seed(0)
data = KarateClub()[0]
hyperboloid = Lorentz(learnable=True)
model = GNN(34, 16, num_layers=3, out_channels=4, geometry=[Euclidean(), Mixed(), hyperboloid])
print(*model.convs, sep="\n")

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    logits = model(data.x, data.edge_index)
    F.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

is_correct = (logits.argmax(1) == data.y)[~data.train_mask]
print(f"test accuracy {is_correct.float().mean():.2f}, curvature {-hyperboloid.c:.2f}")
