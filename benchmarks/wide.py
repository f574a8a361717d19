"""Time the other templates, layers and modes, on inputs that the kernels were not tuned for."""

from functools import partial

import torch
import torch_geometric.nn as pyg

from benchmarks.harness import print_header, print_row, time_workloads
from benchmarks.workloads import (
    TwoLayers,
    create_training_step,
    generate_power_law_graph,
    load_graph,
)
from manifoldnn import Euclidean, Lorentz, Mixed, Poincare, Product, Sphere, nn
from manifoldnn.models import GNN

GEOMETRIES = {
    "Euclidean": Euclidean,
    "Mixed": Mixed,
    "Lorentz": Lorentz,
    "Poincare": Poincare,
    "Sphere": Sphere,
    "Product": lambda: Product(Lorentz(), Sphere()),
}
MAIN_GEOMETRIES = {name: GEOMETRIES[name] for name in ("Euclidean", "Lorentz")}


def create_models(data, conv="gcn", hidden=128, geometries=GEOMETRIES, **options):
    features, classes = data.num_features, int(data.y.max()) + 1
    pyg_options = {key: value for key, value in options.items() if key != "score"}
    models = {"PyG": TwoLayers(conv, features, hidden, classes, **pyg_options)}
    for name, geometry in geometries.items():
        models[name] = GNN(features, hidden, 2, classes, conv=conv, geometry=geometry(), **options)
    return {name: model.to(data.x) for name, model in models.items()}


def create_steps(data, *inputs, extra=(), **options):
    inputs = inputs or (data.x, data.edge_index)
    return {
        name: create_training_step(model, data.y, *inputs, extra=extra)
        for name, model in create_models(data, **options).items()
    }


def create_inference_workloads(data):
    def create_workload(model):
        return torch.no_grad()(lambda: model(data.x, data.edge_index))

    return {name: create_workload(model.eval()) for name, model in create_models(data).items()}


def create_trained_steps(data):
    """After 300 steps with no weight decay, radii are large and gradients are tiny."""
    models = create_models(data, "gated", geometries=MAIN_GEOMETRIES)
    workloads = {
        name: create_training_step(model, data.y, data.x, data.edge_index, decay=0)
        for name, model in models.items()
    }
    for name in MAIN_GEOMETRIES:
        for _ in range(300):
            workloads[name]()
    models["PyG"].load_state_dict(models["Euclidean"].state_dict())
    return workloads


def create_learned_weight_steps(data):
    weight = torch.zeros(data.num_edges, device=data.x.device, requires_grad=True)
    return create_steps(data, data.x, data.edge_index, weight.sigmoid, extra=[weight])


def create_edge_feature_steps(data, conv):
    edge_attr = torch.randn(data.num_edges, 8, device=data.x.device)
    models = create_models(data, conv, geometries=MAIN_GEOMETRIES, edge_dim=8)
    # `GNN` takes edge_weight before edge_attr, and PyG's layers do not.
    inputs = dict.fromkeys(MAIN_GEOMETRIES, (None, edge_attr)) | {"PyG": (edge_attr,)}
    return {
        name: create_training_step(model, data.y, data.x, data.edge_index, *inputs[name])
        for name, model in models.items()
    }


def create_backward_workload(function, *inputs):
    return lambda: function(*inputs).sum().backward()


def create_layer_workloads(data, pyg_layer, create_layer, *inputs):
    """One layer on 64-dimensional points, forward and backward, and its PyG counterpart."""
    v = torch.randn(data.num_nodes, 64, device=data.x.device) / 8
    workloads = {"PyG": create_backward_workload(pyg_layer, v.clone().requires_grad_(), *inputs)}
    for name, create_geometry in GEOMETRIES.items():
        geometry = create_geometry()
        if (layer := create_layer(geometry)) is not None:
            points = geometry.lift(v).detach().requires_grad_()
            workloads[name] = create_backward_workload(layer.to(v.device), points, *inputs)
    return workloads


def iter_layer_cases(data):
    device = data.x.device
    pairs = torch.randint(data.num_nodes, (2, 200_000), device=device)
    batch = torch.arange(data.num_nodes, device=device) // 30
    linear_head, centers = torch.nn.Linear(64, 10).to(device), torch.randn(10, 64, device=device)

    def score_links(x, pairs):
        return 2 - (x[pairs[0]] - x[pairs[1]]).square().sum(1)

    def create_mlr_head(g):
        return nn.MLRHead(64, 10, g) if g.hyperbolic else None

    layers = {
        "Fermi-Dirac, 200,000 pairs": (score_links, lambda g: nn.FermiDirac(geometry=g), pairs),
        "Pool": (pyg.global_mean_pool, lambda g: nn.Pool(geometry=g), batch),
        "LayerNorm": (
            pyg.LayerNorm(64, mode="node").to(device),
            lambda g: nn.LayerNorm(64, mode="node", geometry=g),
        ),
        "BatchNorm": (pyg.BatchNorm(64).to(device), lambda g: nn.BatchNorm(64, geometry=g)),
        "Dropout": (torch.nn.Dropout(0.5), lambda g: nn.Dropout(0.5, g)),
        "LinearHead": (linear_head, lambda g: nn.LinearHead(64, 10, g)),
        "DistanceHead": (lambda x: torch.cdist(x, centers), lambda g: nn.DistanceHead(64, 10, g)),
        "MLRHead": (linear_head, create_mlr_head),
    }
    for name, arguments in layers.items():
        yield name, partial(create_layer_workloads, data, *arguments)


def iter_cases(device):
    cora, pubmed, large = (load_graph(name).to(device) for name in ("cora", "pubmed", "power-law"))
    medium, hubs = (
        generate_power_law_graph(10_000, 100_000, 64, exponent).to(device)
        for exponent in (0.5, 0.95)
    )
    for conv in "gcn", "graph", "gated", "gat", "gatv2", "sage", "gin":
        yield conv, partial(create_steps, medium, conv=conv, hidden=96)
    create_gat_steps = partial(create_steps, medium, conv="gat", hidden=96)
    yield "gat, 8 heads", partial(create_gat_steps, heads=8)
    yield "gat, distance scores", partial(create_gat_steps, score="distance")
    create_main_steps = partial(create_steps, geometries=MAIN_GEOMETRIES)
    for conv in "gat", "gatv2", "gated":
        yield f"{conv}, edge features", partial(create_edge_feature_steps, medium, conv)
    tangent_geometries = {name: GEOMETRIES[name] for name in ("Euclidean", "Poincare")}
    yield (
        "sage, maximum",
        partial(create_steps, medium, conv="sage", aggr="max", geometries=tangent_geometries),
    )
    for conv in "gat", "sage", "gin":
        yield f"{conv}, PubMed", partial(create_main_steps, pubmed, conv=conv)
        yield f"{conv}, power-law", partial(create_main_steps, large, conv=conv)
    yield "inference", lambda: create_inference_workloads(medium)
    yield "width 16", lambda: create_steps(medium, hidden=16)
    yield "width 512", lambda: create_steps(medium, hidden=512)
    new_graph = medium.x, medium.edge_index.clone
    new_features = pubmed.x.clone, pubmed.edge_index
    yield "a new graph at each step", lambda: create_steps(medium, *new_graph)
    yield "new sparse features at each step", lambda: create_main_steps(pubmed, *new_features)
    yield "learned edge weights", lambda: create_learned_weight_steps(medium)
    yield "a few huge hubs", lambda: create_steps(hubs)
    yield "float64", lambda: create_steps(medium.clone().apply(torch.Tensor.double, "x"))
    yield "late in training, gated, Cora", lambda: create_trained_steps(cora)
    yield from iter_layer_cases(pubmed)


def run_suite(options):
    print_header("ms", "PyG", *GEOMETRIES)
    for name, create_workloads in iter_cases(options.device):
        if options.only in name:
            times = time_workloads(create_workloads(), options.device, seconds=0.2, rounds=3)
            print_row(name, *(times.get(column, "") for column in ("PyG", *GEOMETRIES)))
