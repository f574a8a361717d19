"""Classify graphs by whether they have hubs."""

import networkx as nx
import torch
from torch_geometric.utils import from_networkx

from manifoldnn.tasks import train

graphs = []
for seed in range(60):
    with_hubs = nx.barabasi_albert_graph(30, 2, seed=seed)
    without_hubs = nx.gnm_random_graph(30, with_hubs.number_of_edges(), seed=seed)
    for label, graph in enumerate([without_hubs, with_hubs]):
        graphs.append(from_networkx(graph).update({"y": torch.tensor([label])}))

# There are no features, so each node's input is its degree.
model = train(graphs, "graph", geometry="lorentz", batch_size=32, epochs=25)
print(f"test accuracy: {model.scores['test']['accuracy']:.2f}")
print(model.predict(graphs[:4]))
