"""The `embed` and `nearest` commands. Each returns its result as JSON values and as text."""

import random
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manifoldnn import data, tasks
from manifoldnn.cli import files
from manifoldnn.cli.commands import Result
from manifoldnn.cli.options import get_explicit_options
from manifoldnn.cli.reports import escape_control_characters, format_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRAINING_OPTIONS = ("objective", "geometry", "dim", "epochs", "holdout", "compare_flat", "seed")
_SCORE_FORMATS = {
    "map": ("MAP", ".4f"),
    "mean_rank": ("mean rank", ".2f"),
    "scored_nodes": ("scored nodes", ","),
    "holdout_map": ("held-out MAP", ".4f"),
    "holdout_mean_rank": ("held-out mean rank", ".2f"),
    "holdout_pairs": ("held-out pairs", ","),
    "distortion": ("distortion", ".4f"),
    "scored_pairs": ("scored pairs", ","),
}
_DEMO_NODE_COUNT = 500
_DEMO_OPTIONS = {"dim": 5, "epochs": 15, "compare_flat": True}


def run_embed(args: Namespace) -> Result:
    """Learns embeddings or computes a model's, and writes them and their plot."""
    options = get_explicit_options(args, _TRAINING_OPTIONS)
    _validate_embed_arguments(args, options)
    model = tasks.Model.load(args.model, device=args.device) if args.model else None
    if args.data is None:
        graph = _generate_tree(_DEMO_NODE_COUNT)
        options = _DEMO_OPTIONS | options
    elif model:
        graph = files.load_graph(args, model)
    else:
        from manifoldnn.tasks.embedding.training import READ_DEFAULTS

        graph = files.load_graph(
            args, defaults=READ_DEFAULTS[options.get("objective", "hierarchy")]
        )
    if args.center is not None and args.center not in graph.unique_ids:
        raise ValueError(f"--center must be a node of {graph.name}, but is {args.center!r}.")

    if model:
        embeddings = tasks.NodeEmbeddings.from_model(model, graph, batch_size=args.batch_size)
    else:
        embeddings = _train_embeddings(args, graph, options)
    if args.out:
        embeddings.save(args.out, overwrite=args.force)
    if args.plot:
        files.save_figure(_plot_embeddings(embeddings, graph, args.center), args.plot, args.force)

    dim = embeddings.geometry.lower(embeddings.points[:1]).size(1)
    summary = {
        "nodes": len(embeddings.ids),
        "objective": embeddings.objective,
        "geometry": repr(embeddings.geometry),
        "dim": dim,
        "scores": embeddings.scores,
        "out": args.out,
        "plot": args.plot,
    }
    lines = [
        f"{graph.name}: {len(embeddings.ids):,} points in {embeddings.geometry}, dimension {dim}",
        *_format_scores(embeddings.scores),
        *(f"Wrote {path}." for path in (args.out, args.plot) if path),
    ]
    return summary, "\n".join(lines)


def run_nearest(args: Namespace) -> Result:
    """Lists the nearest neighbors of some nodes."""
    table = tasks.NodeEmbeddings.load(args.file).find_nearest(args.ids, args.top)
    rows = [tuple(table.columns)] + [
        (escape_control_characters(node), escape_control_characters(neighbor), f"{distance:.4f}")
        for node, neighbor, distance in table.itertuples(index=False)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    return {"neighbors": table.to_dict("records")}, "\n".join(lines)


def _validate_embed_arguments(args: Namespace, options: Mapping[str, object]) -> None:
    if args.model and options:
        flag = next(iter(options)).replace("_", "-")
        raise ValueError(f"--{flag} applies to training, so it cannot be used with --model.")
    for is_invalid, message in (
        (args.model and args.data is None, "--model requires DATA, the graph to embed."),
        (args.batch_size is not None and not args.model, "--batch-size requires --model."),
        (args.center is not None and not args.plot, "--center requires --plot."),
        (args.data is not None and not args.out, "--out FILE is required with DATA."),
    ):
        if is_invalid:
            raise ValueError(message)
    if args.out:
        files.check_output(args, args.out)
    if args.plot:
        files.check_figure_output(args, args.plot)
    if args.out and args.plot and Path(args.out).resolve() == Path(args.plot).resolve():
        raise ValueError(f"--out and --plot must be different files, but both are {args.out}.")


def _train_embeddings(
    args: Namespace, graph: data.Graph, options: Mapping[str, Any]
) -> tasks.NodeEmbeddings:
    try:
        return tasks.embed_graph(graph, device=args.device, progress=not args.quiet, **options)
    except tasks.Interrupted as interruption:
        if not args.out:
            raise KeyboardInterrupt from None
        if Path(args.out).exists():
            raise KeyboardInterrupt(f"The earlier {args.out} is unchanged.") from None
        interruption.model.save(args.out)
        raise KeyboardInterrupt(f"The embedding so far is in {args.out}.") from None


def _plot_embeddings(
    embeddings: tasks.NodeEmbeddings, graph: data.Graph, center: str | None
) -> Figure:
    from manifoldnn import plot

    if embeddings.objective == "hierarchy":
        return plot.hierarchy(embeddings, center=center, title=graph.name)
    ids = embeddings.ids.tolist()
    has_classes = graph.target_type == "class" and len(graph.data.y) == len(ids)
    return plot.embedding(
        embeddings.points,
        embeddings.geometry,
        embeddings.edge_index,
        labels=graph.data.y if has_classes else None,
        classes=graph.classes,
        title=graph.name,
        names=ids,
        center=None if center is None else ids.index(center),
    )


def _format_scores(scores: Mapping[str, float]) -> list[str]:
    rows = {}
    for name, (title, spec) in _SCORE_FORMATS.items():
        if name in scores:
            rows[title] = format(scores[name], spec)
            if f"flat_{name}" in scores and isinstance(scores[name], float):
                rows[title] = f"{rows[title]:<8} flat space: {scores[f'flat_{name}']:{spec}}"
    return format_rows(rows)


def _generate_tree(node_count: int) -> data.Graph:
    """Returns a tree in which each node has a random earlier parent, and its path as its id."""
    import numpy as np
    import torch
    from torch_geometric.data import Data

    generator = random.Random(0)
    parents = [generator.randrange(child) for child in range(1, node_count)]
    ids, child_counts = ["root"], [0] * node_count
    for parent in parents:
        child_counts[parent] += 1
        ids.append(f"{ids[parent]}/{child_counts[parent]}")
    edge_index = torch.tensor([range(1, node_count), parents])
    tree = Data(edge_index=edge_index, num_nodes=node_count)
    return data.Graph(tree, np.array(ids, object), directed=True, name="A random tree")
