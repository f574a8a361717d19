"""Write a convolution once, and get the fused sums in every geometry."""

from torch_geometric.datasets import KarateClub

from manifoldnn import Euclidean, Lorentz, Poincare, Sphere
from manifoldnn.models import GNN
from manifoldnn.nn import Conv
from manifoldnn.testing import check_layer


# --8<-- [start:template]
class TwoHopConv(Conv):
    """Adds a node to the means over its one-hop and two-hop neighbors."""

    def __init__(self, in_channels, out_channels, **kwargs):
        super().__init__(in_channels, out_channels, aggr="mean", **kwargs)
        self.lin_root = self.linear(in_channels, out_channels)
        self.lin_rel = self.linear(in_channels, out_channels)

    def forward(self, x, edge_index, edge_weight=None, *, relu=False):
        x, _ = self.ends(x)
        graph = self.graph(edge_index, x, x, edge_weight)
        one_hop = self.geometry.aggregate(self.lin_rel(x), graph)
        two_hops = self.geometry.aggregate(one_hop, graph)
        return self.output(relu).add(self.lin_root(x), one_hop, two_hops)


# --8<-- [end:template]

data = KarateClub()[0]
for geometry in Euclidean(), Lorentz(), Poincare(), Sphere():
    check_layer(TwoHopConv(3, 4, geometry=geometry), max_examples=3)
    model = GNN(34, 16, 2, 4, conv=TwoHopConv, geometry=geometry)
    print(model.convs[0], "returns logits of shape", list(model(data.x, data.edge_index).shape))
