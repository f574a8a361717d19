"""Reads GML.

NetworkX reads `1e-05` as 1, rejects `NaN` and discards the orientation of undirected edges. igraph
rounds long integers and leaves numeric character references undecoded.
"""

import html
import re
from pathlib import Path

from manifoldnn.data.errors import format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.records import GraphRecords, GraphTables
from manifoldnn.data.readers.text import read_text

type _Value = str | int | float | _Entries
type _Entries = list[tuple[str, _Value]]

_TOKEN = re.compile(r'#.*|"[^"]*"|[\[\]"]|[^\s\[\]"]+')
_ENTITY = re.compile(r"&#?\w{1,10};")
_NETWORKX_LIST_MARKER = "_networkx_list_start"


def read_gml(path: Path, options: ReadOptions) -> GraphTables:
    """Reads a GML file. Labels are the ids if they are all distinct, as NetworkX writes them."""
    records = GraphRecords(str(path), "GML")
    document = _parse_entries(read_text(path, options.encoding, is_markup=True), records)
    graphs = [value for key, value in document if key == "graph" and isinstance(value, list)]
    if len(graphs) != 1:
        raise records.make_error(f"it holds {len(graphs)} graphs, but must hold one")
    records.directed = _parse_direction(_collect_attributes(graphs[0]).get("directed", 0), records)
    for key, value in graphs[0]:
        if key not in ("node", "edge"):
            continue
        attributes = _collect_attributes(value if isinstance(value, list) else [])
        if key == "node":
            records.add_node(attributes.pop("id", None), attributes)
        else:
            directed = _parse_direction(attributes.pop("directed", records.directed), records)
            source, target = attributes.pop("source", None), attributes.pop("target", None)
            records.add_edge(source, target, attributes, directed)
    labels = {str(node.get("label", "")) for node in records.nodes.values()} - {""}
    return records.build_tables(options, "label" if len(labels) == len(records.nodes) else "id")


def _parse_entries(text: str, records: GraphRecords) -> _Entries:
    stack: list[_Entries] = [[]]
    key = None
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] == "#":
            continue
        if key is None and token == "]" and len(stack) > 1:
            stack.pop()
        elif key is None and (token[0].isalpha() or token[0] == "_"):
            key = token
        elif key is None or token in ("]", '"'):
            line = text.count("\n", 0, match.start()) + 1
            raise records.make_error(f"unexpected {format_value(token)} on line {line}")
        else:
            value = [] if token == "[" else _parse_scalar(token)
            stack[-1].append((key, value))
            if isinstance(value, list):
                stack.append(value)
            key = None
    if key is not None or len(stack) > 1:
        raise records.make_error("it ends inside a list")
    return stack[0]


def _parse_scalar(token: str) -> _Value:
    if token[0] == '"':
        return _ENTITY.sub(lambda entity: html.unescape(entity[0]), token[1:-1])
    try:
        return int(token) if token.lstrip("+-").isdecimal() else float(token)
    except ValueError:
        return token


def _collect_attributes(entries: _Entries) -> dict[str, object]:
    """Returns the scalar entries. A repeated key is a list; nested entries describe the drawing."""
    values: dict[str, list[_Value]] = {}
    for key, value in entries:
        if not isinstance(value, list):
            values.setdefault(key, []).append(value)
    return {
        key: items[0] if len(items) == 1 else [i for i in items if i != _NETWORKX_LIST_MARKER]
        for key, items in values.items()
    }


def _parse_direction(value: object, records: GraphRecords) -> bool:
    if value not in (0, 1):
        raise records.make_error(f"directed must be 0 or 1, but is {format_value(value)}")
    return value == 1
