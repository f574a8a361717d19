"""Reads GraphML and GEXF from their element trees.

NetworkX and igraph both drop nested graphs and defaults declared `for="all"`. NetworkX also merges
parallel edges that share an id, and discards the orientation of undirected edges.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from manifoldnn.data.errors import DataError, format_cause, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.records import GraphRecords, GraphTables
from manifoldnn.data.readers.text import read_bytes

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DIRECTIONS = {"directed": True, "undirected": False, "mutual": False}


@dataclass(frozen=True)
class _Attribute:
    name: str
    type: str
    default: str | None


def read_graphml(path: Path, options: ReadOptions) -> GraphTables:
    """Reads a GraphML file that holds one graph. Nested graphs are flattened."""
    records = GraphRecords(str(path), "GraphML")
    root = _parse_document(path, records)
    if root.find(".//{*}hyperedge") is not None:
        raise records.make_error("hyperedges are not supported")
    declared: dict[str, dict[str | None, _Attribute]] = {"node": {}, "edge": {}}
    # yEd stores its drawing under keys with a `yfiles.type`.
    drawing_keys = {key.get("id") for key in root.iterfind("{*}key[@yfiles.type]")}
    for key in root.iterfind("{*}key"):
        name, default = key.get("attr.name") or key.get("id", ""), key.findtext("{*}default")
        for kind, keys in declared.items():
            if key.get("for", "all") in (kind, "all") and key.get("id") not in drawing_keys:
                keys[key.get("id")] = _Attribute(name, key.get("attr.type", ""), default)

    def read_attributes(element: Element, kind: str) -> dict[str, object]:
        items = [item for item in element.iterfind("{*}data") if len(item) == 0]
        values = [(i.get("key"), i.text) for i in items if i.get("key") not in drawing_keys]
        return _parse_attributes(records, declared[kind], values)

    for graph in root.iterfind(".//{*}graph"):
        is_directed = _parse_flag(records, _DIRECTIONS, graph.get("edgedefault", "undirected"))
        records.directed = records.directed or is_directed
        for node in graph.iterfind("{*}node"):
            records.add_node(node.get("id"), read_attributes(node, "node"))
        for edge in graph.iterfind("{*}edge"):
            directed = _parse_flag(records, _BOOLEANS, edge.get("directed", str(is_directed)))
            attributes = read_attributes(edge, "edge")
            records.add_edge(edge.get("source"), edge.get("target"), attributes, directed)
    return records.build_tables(options)


def read_gexf(path: Path, options: ReadOptions) -> GraphTables:
    """Reads a GEXF file with static attributes. Nested nodes are flattened."""
    records = GraphRecords(str(path), "GEXF")
    graph = _parse_document(path, records).findall("{*}graph")[0]
    records.directed = _parse_flag(records, _DIRECTIONS, graph.get("defaultedgetype", "undirected"))
    declared = {
        kind: {
            item.get("id"): _Attribute(
                item.get("title") or item.get("id", ""),
                item.get("type", ""),
                item.findtext("{*}default"),
            )
            for item in graph.iterfind(f"{{*}}attributes[@class='{kind}']/{{*}}attribute")
        }
        for kind in ("node", "edge")
    }
    declared["edge"].setdefault("weight", _Attribute("weight", "double", None))

    def read_attributes(element: Element, kind: str) -> dict[str, object]:
        items = element.iterfind("{*}attvalues/{*}attvalue")
        values = [(item.get("for", item.get("id")), item.get("value")) for item in items]
        builtin = {key: element.get(key) for key in ("label", "weight", "kind", "start", "end")}
        if builtin["label"] == element.get("id"):
            del builtin["label"]
        present = {key: value for key, value in builtin.items() if value is not None}
        return present | _parse_attributes(records, declared[kind], values)

    for node in graph.iterfind(".//{*}node"):
        records.add_node(node.get("id"), read_attributes(node, "node"))
    for edge in graph.iterfind(".//{*}edge"):
        direction = edge.get("type")
        directed = _parse_flag(records, _DIRECTIONS, direction) if direction else None
        attributes = read_attributes(edge, "edge")
        records.add_edge(edge.get("source"), edge.get("target"), attributes, directed)
    return records.build_tables(options)


def _parse_document(path: Path, records: GraphRecords) -> Element:
    content = read_bytes(path, is_markup=True)
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise records.make_error(format_cause(error)) from error
    if (count := len(root.findall("{*}graph"))) != 1:
        raise DataError(f"{path} holds {count} {records.format} graphs. Save one graph per file.")
    return root


def _parse_flag(records: GraphRecords, values: dict[str, bool], text: str) -> bool:
    if (value := values.get(text.strip().lower())) is None:
        raise records.make_error(f"{format_value(text)} is not one of {', '.join(values)}")
    return value


def _parse_attributes(
    records: GraphRecords,
    declared: dict[str | None, _Attribute],
    values: Iterable[tuple[str | None, str | None]],
) -> dict[str, object]:
    """Returns the values by attribute name, converted to their types and with the defaults."""
    texts: dict[str | None, str | None] = {}
    for key, text in values:
        if key not in declared:
            raise records.make_error(f"the attribute {format_value(key)} is not declared")
        if texts.setdefault(key, text) != text:
            name = format_value(declared[key].name)
            raise records.make_error(f"the attribute {name} has several values on one element")
    parsed: dict[str, object] = {}
    for key, attribute in declared.items():
        text = texts.get(key, attribute.default)
        if text is not None and text.strip():
            parsed[attribute.name] = _parse_value(records, attribute, text)
    return parsed


def _parse_value(records: GraphRecords, attribute: _Attribute, text: str) -> object:
    if attribute.type == "boolean":
        return _parse_flag(records, _BOOLEANS, text)
    if attribute.type not in ("int", "integer", "long", "float", "double"):
        return text
    try:
        return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
    except ValueError:
        problem = f"{format_value(text)} in {format_value(attribute.name)} is not a number"
        raise records.make_error(problem) from None
