"""Each defective layer fails the law that it violates."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg

from manifoldnn import Adjacency, Euclidean, Geometry, Lorentz, Product, nn
from manifoldnn.models import GNN
from manifoldnn.testing import LawViolation, check_layer, list_layer_laws
from tests.parameters import every_template, perturb_parameters


class Torus(Geometry):
    """A point has twice as many columns as dimensions."""

    def lift(self, v):
        return torch.cat([v.cos(), v.sin()], -1)

    def lower(self, x):
        return torch.atan2(*x.chunk(2, -1)[::-1])


class AmbientResidual(nn.GraphConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index) + x


class AddsFirstNode(nn.GraphConv):
    def forward(self, x, edge_index):
        return self.geometry.add(super().forward(x, edge_index), x[:1].expand_as(x))


class SortsWeights(nn.GraphConv):
    def forward(self, x, edge_index, edge_weight=None):
        if edge_weight is not None:
            edge_weight = edge_weight[Adjacency(edge_index).edge_index[1].argsort(stable=True)]
        return super().forward(x, edge_index, edge_weight)


class ReversesEdgeFeatures(nn.ResGatedGraphConv):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, edge_dim=2, **options)

    def forward(self, x, edge_index, edge_attr):
        return super().forward(x, edge_index, edge_attr.roll(1, 0))


class DropsAdjacencyWeights(nn.GraphConv):
    def forward(self, x, edge_index, edge_weight=None):
        return super().forward(x, Adjacency(edge_index).edge_index, edge_weight)


class PropagateDoublesSums(nn.GraphConv):
    def forward(self, x, edge_index):
        out, is_fused = super().forward(x, edge_index), self.graph(edge_index, x, x).fused
        return out if is_fused else self.geometry.map(lambda v: 2 * v, out)


class ExponentiatesInput(nn.GraphConv):
    def forward(self, x, edge_index):
        return super().forward(self.geometry.map(torch.exp, x), edge_index)


class DropoutOnAmbientColumns(nn.GraphConv):
    def forward(self, x, edge_index):
        return F.dropout(super().forward(x, edge_index), 0.5, self.training)


class DropoutInEvaluation(nn.GraphConv):
    def forward(self, x, edge_index):
        return self.geometry.map(F.dropout, super().forward(x, edge_index))


class InPlaceActivation(nn.GraphConv):
    def forward(self, x, edge_index):
        return super().forward(x.relu_(), edge_index)


class AssumesDenseFeatures(nn.GraphConv):
    def __init__(self, *sizes, geometry):
        super().__init__(*sizes, geometry=geometry, in_geometry=Euclidean())

    def forward(self, x, edge_index):
        return super().forward(x - x.mean(0), edge_index)


class IgnoresRelu(nn.GraphConv):
    def forward(self, x, edge_index, *, relu=False):
        return super().forward(x, edge_index)


DEFECTS = {
    AmbientResidual: "outputs are points",
    AddsFirstNode: "renumbering nodes renumbers outputs",
    SortsWeights: "renumbering nodes renumbers outputs",
    ReversesEdgeFeatures: "renumbering nodes renumbers outputs",
    DropsAdjacencyWeights: "all forms of a graph agree",
    PropagateDoublesSums: "fused and per edge sums agree",
    ExponentiatesInput: "float32 outputs and gradients are finite",
    DropoutOnAmbientColumns: "training outputs and gradients are finite",
    DropoutInEvaluation: "evaluation is deterministic",
    InPlaceActivation: "inputs are not modified",
    AssumesDenseFeatures: "sparse and dense features agree",
    IgnoresRelu: "fused path equals the definition",
}


def get_law(layer, name):
    (law,) = (law for law in list_layer_laws(layer, 3, max_examples=1) if law.name == name)
    return law


@pytest.mark.parametrize(("cls", "name"), DEFECTS.items())
def test_defective_layer_fails_its_law(cls, name):
    with pytest.raises(LawViolation) as caught:
        get_law(cls(3, 3, geometry=Lorentz()), name).check()
    assert caught.value.law == name
    assert isinstance(caught.value.__cause__, AssertionError | ValueError | RuntimeError)


def test_every_law_has_a_defective_layer():
    laws = list_layer_laws(nn.GraphConv(3, 3, geometry=Lorentz(), in_geometry=Euclidean()))
    assert {law.name for law in laws} == set(DEFECTS.values())


def test_layer_fails_if_a_fused_method_of_its_geometry_differs_from_the_definition():
    class EndingDropsBias(Torus):
        def ending(self, bias=None, relu=False):
            return super().ending(None, relu)

    layer = perturb_parameters(nn.GCNConv(3, 3, geometry=EndingDropsBias()))
    with pytest.raises(LawViolation, match="not close"):
        get_law(layer, "fused path equals the definition").check()


def test_laws_that_compare_a_layer_with_itself_are_omitted():
    names = {law.name for law in list_layer_laws(nn.Map(torch.tanh, Torus()), 3)}
    assert names.isdisjoint({"fused and per edge sums agree", "all forms of a graph agree"})
    assert "fused path equals the definition" not in names


def test_check_layer_reports_every_failed_law_unless_skipped():
    class TwoDefects(DropoutOnAmbientColumns, AddsFirstNode):
        pass

    layer = TwoDefects(3, 3, geometry=Lorentz())
    with pytest.raises(LawViolation) as caught:
        check_layer(layer, max_examples=1)
    names = [violation.law for violation in caught.value.violations]
    assert names == [DEFECTS[AddsFirstNode], DEFECTS[DropoutOnAmbientColumns]]
    check_layer(layer, max_examples=1, skip=names)


@every_template
def test_templates_pass_in_a_custom_geometry_of_any_width(template):
    check_layer(template(3, 4, geometry=Product(Torus(), Lorentz())), 3, max_examples=1)


def test_lazy_layer_passes():
    check_layer(nn.GCNConv(-1, 4, geometry=Lorentz()), 3, max_examples=1)


def test_wrapped_pyg_layer_passes():
    check_layer(nn.Tangent(pyg.GCNConv(3, 4), Torus()), 3, max_examples=1)


def test_model_passes_with_a_custom_call():
    model = GNN(3, 4, 2, 2, conv="sage", geometry=Lorentz(), dropout=0.5, norm="batch")
    check_layer(model, call=GNN.embed, max_examples=1)


def test_custom_call_receives_edge_features():
    model = GNN(3, 4, 2, 2, conv="gine", edge_dim=2, geometry=Lorentz())
    check_layer(model, call=GNN.embed, edge_dim=2, max_examples=1)


def test_layer_class_instead_of_an_instance_is_rejected():
    with pytest.raises(TypeError, match="must be a module"):
        check_layer(nn.GCNConv, 3)
