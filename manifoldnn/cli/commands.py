"""The handlers of the commands. Each returns its result as JSON values and as text.

Imports are deferred, so that each command loads only the libraries that it uses.
"""

import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from manifoldnn import data, tasks
from manifoldnn.cli import files, reports
from manifoldnn.cli.options import READ_FIELDS, SETTING_FIELDS, get_explicit_options
from manifoldnn.tasks.storage.atomic_write import check_output_is_not_input

type Result = tuple[Mapping[str, object], str]


def run_inspect(args: Namespace) -> Result:
    """Describes a graph."""
    statistics = data.inspect(args.data, **get_explicit_options(args, READ_FIELDS))
    return statistics, reports.format_graph(statistics)


def run_compare(args: Namespace) -> Result:
    """Compares geometries."""
    settings = _read_settings(args)
    if args.plot:
        files.check_figure_output(args, args.plot)
    comparison = tasks.compare(
        files.load_graph(args),
        args.task,
        settings,
        device=args.device,
        progress=not args.quiet,
        **get_explicit_options(args, ("seeds", "convs", "geometries")),
    )
    if args.plot:
        from manifoldnn import plot

        files.save_figure(plot.comparison(comparison.to_json()), args.plot, args.force)
    return comparison.to_json(), str(comparison)


def run_train(args: Namespace) -> Result | None:
    """Trains and saves a model. Under torchrun, only rank 0 has a result."""
    settings = _read_settings(args)

    from manifoldnn.tasks.storage import run_files
    from manifoldnn.tasks.training.distributed import get_rank_and_world_size

    is_rank_zero = get_rank_and_world_size()[0] == 0
    args.quiet = args.quiet or not is_rank_zero
    if is_rank_zero:
        for path in (args.out, run_files.get_checkpoint_path(args.out)):
            check_output_is_not_input(path, files.get_input_paths(args))
        run_files.check_outputs(args.out, args.force, args.resume)
    defaults = run_files.get_resume_read_options(args.out) if args.resume else None
    model = tasks.train(
        files.load_graph(args, defaults=defaults),
        args.task,
        settings,
        out=args.out,
        overwrite=args.force,
        resume=args.resume,
        checkpoint_seconds=args.checkpoint_seconds,
        device=args.device,
        progress=not args.quiet,
    )
    if not is_rank_zero:
        return None
    return model.to_json() | {"out": args.out}, reports.format_model(model, args.out)


def run_predict(args: Namespace) -> Result:
    """Writes a model's predictions."""
    files.check_output(args, args.out)

    from manifoldnn.tasks.storage.tables import write_table

    model = tasks.Model.load(args.model, device=args.device)
    graph, pairs = files.load_graph(args, model), None
    if args.pairs:
        pairs = data.read_pairs(args.pairs, graph, **get_explicit_options(args, READ_FIELDS))
    table = model.predict(graph, pairs, **get_explicit_options(args, ("top", "batch_size")))
    write_table(table, args.out, args.force)
    return {"out": args.out, "rows": len(table)}, f"Wrote {len(table):,} rows to {args.out}."


def run_plot(args: Namespace) -> Result:
    """Plots a model's embedding of a graph, or without a graph its learning curves."""
    files.check_figure_output(args, args.out)

    import torch

    from manifoldnn import plot

    model = tasks.Model.load(args.model, device=args.device)
    if args.data is None:
        figure = plot.curves(model.history.to_json(), title=Path(args.model).name)
    else:
        graph, task = files.load_graph(args, model), model.schema.task
        has_classes = graph.target_type == "class"
        has_one_value = graph.target_type == "regression" and len(graph.classes) == 1
        part_codes = model.get_part_codes(graph) if task in ("node", "graph") else None
        figure = plot.embedding(
            model.embed(graph, batch_size=args.batch_size),
            model.geometry,
            None if task == "graph" else graph.data.edge_index,
            labels=graph.data.y.flatten() if has_classes or has_one_value else None,
            classes=graph.classes if has_classes else None,
            title=graph.name,
            train_mask=None if part_codes is None else torch.tensor(part_codes == 0),
        )
    files.save_figure(figure, args.out, args.force)
    return {"out": args.out}, f"Wrote {args.out}."


def _read_settings(args: Namespace) -> tasks.Settings:
    values = {}
    if args.settings:
        try:
            values = json.loads(Path(args.settings).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{args.settings} is not JSON: {error}.") from error
        if not isinstance(values, dict):
            raise ValueError(f'{args.settings} must hold one JSON object, such as {{"lr": 0.01}}.')
    return tasks.Settings.from_json(values | get_explicit_options(args, SETTING_FIELDS))
