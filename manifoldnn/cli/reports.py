"""Formats results and messages as text for a terminal."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manifoldnn.tasks import Model

_MAX_LISTED_VALUES = 10


def escape_control_characters(line: str) -> str:
    """Escapes control characters, with which a name in a file could inject terminal commands."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def print_message(message: str) -> None:
    """Prints one line on stderr."""
    print("manifoldnn:", escape_control_characters(" ".join(message.split())), file=sys.stderr)


def format_graph(statistics: Mapping[str, Any]) -> str:
    """Formats the result of `data.inspect`."""
    reading: dict[str, str] = {}
    for section, value in statistics["reading"].items():
        if isinstance(value, Mapping):
            reading |= {f"{section}: {key}": _format_value(item) for key, item in value.items()}
        elif section != "notes":
            reading[section] = _format_value(value)
    lines = [
        statistics["name"],
        *format_rows(dict(_iter_graph_rows(statistics))),
        "",
        "Read as",
        *format_rows(reading),
    ]
    return "\n".join([*lines, *(f"  Note: {note}" for note in statistics["reading"]["notes"])])


def format_model(model: Model, path: str) -> str:
    """Formats the summary of a model that has been saved to `path`."""
    from manifoldnn.tasks import model_summary  # Deferred, because it imports torch.

    lines = [f"Saved a model for the {model.schema.task} task: {path}"]
    lines += format_rows(model_summary.get_summary_rows(model))
    if candidates := model_summary.get_candidate_rows(model):
        lines += ["", f"Candidates, by validation {model.history.metric}", *format_rows(candidates)]
    if notes := model_summary.get_summary_notes(model):
        lines += ["", *map(escape_control_characters, notes)]
    return "\n".join(lines)


def _iter_graph_rows(statistics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    templates = {
        "graphs": "{graphs:,}" if statistics["graphs"] > 1 else "",
        "nodes": "{nodes:,} ({degree[isolated]:,} isolated)",
        "sides": "{sources:,} sources, {targets:,} targets" if statistics["sources"] else "",
        "edges": "{edges:,} ({edge_kind}, self-loops: {self_loops:,})",
        "features": "{features:,}",
        "edge features": "{edge_features:,}" if statistics["edge_features"] else "",
        "labels": "{labels}",
        "edge labels": "{edge_labels}" if statistics["edge_target_type"] else "",
        "split": statistics["split"]
        and "train {split[train]:,}, val {split[val]:,}, test {split[test]:,}",
        "degree": "min {degree[min]:,}, median {degree[median]:g}, mean {degree[mean]:.1f}, "
        "max {degree[max]:,}",
        "components": "{components[count]:,}; the largest has {components[largest]:,} nodes",
    }
    edge_kind = "directed" if statistics["directed"] else "undirected"
    values = {
        **statistics,
        "edge_kind": edge_kind + (", weighted" if statistics["weighted"] else ""),
        "labels": _format_labels(statistics["target_type"], statistics["class_counts"]),
        "edge_labels": _format_labels(
            statistics["edge_target_type"], statistics["edge_class_counts"]
        ),
    }
    yield from ((name, text.format_map(values)) for name, text in templates.items() if text)
    if homophily := statistics["homophily"]:
        text = f"{homophily['edge']:.2f} of edges are within a class"
        if homophily["adjusted"] is not None:
            text += f"; {homophily['adjusted']:.2f} adjusted for chance"
        yield "homophily", text
    if statistics["hyperbolicity"]:
        text = (
            "delta {delta:g} (0 on a tree), mean {mean:.2f}, among {sampled_nodes} sampled nodes "
            "of diameter {diameter}"
        )
        yield "hyperbolicity", text.format_map(statistics["hyperbolicity"])


def _format_labels(target_type: str | None, counts: Mapping[str, int]) -> str:
    if not counts:
        return target_type or "none"
    sizes = [f"{name} ({count:,})" for name, count in counts.items()]
    noun = "classes" if target_type == "class" else "labels"
    return f"{len(sizes):,} {noun}: {_format_value(sizes)}"


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str) and len(value) == 1 and not value.isalnum():
        return repr(value)
    if isinstance(value, list | tuple):
        omitted_count = len(value) - _MAX_LISTED_VALUES
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        return ", ".join(map(_format_value, value[:_MAX_LISTED_VALUES])) + suffix
    return "" if value is None else str(value)


def format_rows(rows: Mapping[str, str]) -> list[str]:
    """Returns one indented line per non-empty row, in two aligned columns."""
    width = max(map(len, rows), default=0)
    lines = [f"  {name:<{width}}  {text}" for name, text in rows.items() if text]
    return list(map(escape_control_characters, lines))
