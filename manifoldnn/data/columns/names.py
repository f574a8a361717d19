"""Conventional column names. Patterns match keys, the results of `strip_non_alphanumeric`."""

import re
from collections.abc import Collection, Sequence
from itertools import product

from manifoldnn.data.columns.parsing import casefold_name, is_number, strip_non_alphanumeric
from manifoldnn.data.options import Column, ReadOptions
from manifoldnn.data.readers.csv_dialect import HeaderHints

ID_NAMES = ("id", "nodeid", "node", "nodes", "vertexid", "vertex", "name")
LABEL_NAMES = ("label", "class", "labels", "classlabel")
GRAPH_ID_NAMES = ("graphid", "graph", "graphindex", "moleculeid", "molid", "networkid")

ID_LIKE = re.compile(r"(?:.*[\W_])?(?i:id|uuid)|.*[a-z](?:Id|ID)")  # Matches the name as written.

_SOURCE, _TARGET = (
    re.compile(rf"(?:{terms})(?:node|vertex)?(?:id|name)?|(?:node|id)(?:{terms})")
    for terms in (
        "source|src|from|origin|head|parent|sender|citing|start|subject"
        "|origen|origem|origine|fuente|quelle|von|bron|van",
        "target|tgt|dst|dest|destination|to|tail|child|receiver|recipient|cited|end|object"
        "|destino|destinazione|cible|ziel|nach|doel|naar",
    )
)
_PAIR_SUFFIXES = [("1", "2"), ("a", "b"), ("u", "v")]
_PARENT = re.compile(
    "(?:parent|manager|supervisor|boss|reportsto|hypernym|broader|superclass|ancestor"
    "|jefe|padre|vorgesetzte)[a-z]{0,10}"
)
_NOT_AN_ENDPOINT = re.compile(
    r"unnamed\d+|id|edgeid|index|weights?|value|count|score|rating|sign|label|class|type|kind"
    r"|time|timestamp|date|year|split|(?:train|val|test)mask"
)
# Two endpoint columns of different entity types have separate ids.
_ENTITY_TYPES = [
    "user|customer|client|author|actor|person|member|student|reviewer|patient|player|employee",
    "item|product|article|asin|sku|paper|book|isbn|movie|film|video|anime|game|song|track|album",
    "artist|business|merchant|venue|restaurant|company|organization|club|group|event|project",
    "course|skill|job|tag|topic|genre|ingredient",
    "drug|compound|chemical",
    "disease|symptom",
    "gene|protein",
    "document|doc|post|page|repo|playlist|recipe|question",
    "word|term",
]
# Terms that relate two nodes of one entity type.
_RELATIONS = (
    "friend|follower|followee|followed|following|neighbou?r|contact|partner|coauthor|caller|callee"
    "|payer|payee|buyer|seller|rater|ratee|trustor|trustee|winner|loser|advisor|advisee|mentor"
    "|mentee|subordinate|report|hyponym|narrower|subclass|descendant|dependency|package|other"
    "|node|vertex|name|category|concept"
)


def find_named_endpoints(names: Sequence[str]) -> tuple[int, int] | None:
    """Returns the indices of the columns named source and target, or synonyms of those."""
    keys = [strip_non_alphanumeric(name) for name in names]
    for source, target in [("source", "target"), ("src", "dst"), ("from", "to")]:
        if source in keys and target in keys:
            return keys.index(source), keys.index(target)
    sources, targets = (_find_matches(pattern, keys) for pattern in (_SOURCE, _TARGET))
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def find_paired_endpoints(names: Sequence[str]) -> tuple[int, int] | None:
    """Returns the indices of the first pair such as `node1` and `node2`, or `id_a` and `id_b`."""
    indices = {strip_non_alphanumeric(name): index for index, name in enumerate(names)}
    for (key, index), (first, second) in product(indices.items(), _PAIR_SUFFIXES):
        if key.endswith(first) and key != "unnamed1" and key[:-1] + second in indices:
            return index, indices[key[:-1] + second]
    return None


def find_remaining_endpoints(names: Sequence[str]) -> tuple[int, int] | None:
    """Returns the indices of the only two columns whose names denote, or permit, an endpoint."""
    keys = [strip_non_alphanumeric(name) for name in names]
    if len(parents := _find_matches(_PARENT, keys)) == 1:
        # An adjacency list of a tree: `id, name, parent_id`.
        stem = "id" if keys[parents[0]].endswith("id") else "name"
        children = [i for i, key in enumerate(keys) if key.endswith(stem) and i != parents[0]]
        if stem in keys or len(children) == 1:
            child = keys.index(stem) if stem in keys else children[0]
            return min(child, parents[0]), max(child, parents[0])
    remaining = [i for i, key in enumerate(keys) if not _NOT_AN_ENDPOINT.fullmatch(key)]
    if len(remaining) > 2:
        remaining = [
            index
            for index in remaining
            if index in parents or _get_entity_type(names[index]) is not None
        ]
    return (remaining[0], remaining[1]) if len(remaining) == 2 else None


def find_parent_endpoint(source: str, target: str) -> int | None:
    """Returns 0 if only the source column is named as a parent, and 1 if only the target is."""
    parents = _find_matches(_PARENT, [strip_non_alphanumeric(name) for name in (source, target)])
    return parents[0] if len(parents) == 1 else None


def have_separate_ids(source: str, target: str) -> bool | None:
    """Returns whether two column names imply separate ids, or `None` if that is ambiguous."""
    names = [source, target]
    if find_named_endpoints(names) or find_paired_endpoints(names):
        return False
    if any(map(_is_relation, names)):
        return False
    entity_types = [_get_entity_type(name) for name in names]
    if None not in entity_types:
        return entity_types[0] != entity_types[1]
    is_qualified_id = [ID_LIKE.fullmatch(name) and _get_stem(name) for name in names]
    first, second = map(_get_stem, names)
    return None if all(is_qualified_id) and first not in second and second not in first else False


def make_edge_header_hints(
    options: ReadOptions, ids: Collection[str], is_default: bool
) -> HeaderHints:
    """Returns the rules that recognize the header of an edge list."""
    columns = [options.source_column, options.target_column, options.weight, options.edge_label]
    requested = {casefold_name(name) for name in _select_names(columns)}

    def is_certain_header(cells: list[str]) -> bool:
        if requested and requested <= set(map(casefold_name, cells)):
            return True
        return (
            not all(cell in ids for cell in cells[:2]) and find_named_endpoints(cells) is not None
        )

    def is_likely_header(cells: list[str]) -> bool:
        if len(cells[0]) > 1 and find_paired_endpoints(cells) is not None:
            return True
        if any(_PARENT.fullmatch(strip_non_alphanumeric(cell)) for cell in cells):
            return True
        return all(
            ID_LIKE.fullmatch(cell) or _is_relation(cell) or _get_entity_type(cell) is not None
            for cell in cells[:2]
        )

    return HeaderHints(
        "header", options.header, is_certain_header, is_likely_header, ids, is_default
    )


def make_node_header_hints(options: ReadOptions, is_default: bool) -> HeaderHints:
    """Returns the rules that recognize the header of a node table."""
    requested = _select_names([options.id_column, options.label, *(options.features or ())])
    known = {*ID_NAMES, *LABEL_NAMES, *map(strip_non_alphanumeric, requested)} - {""}

    def is_certain_header(cells: list[str]) -> bool:
        return not is_number(cells[0]) and not known.isdisjoint(map(strip_non_alphanumeric, cells))

    # A node that is mistaken for the header is detected: its edges refer to an unknown node.
    return HeaderHints(
        "node_header", options.node_header, is_certain_header, lambda _: True, (), is_default
    )


def _select_names(columns: Sequence[Column | tuple[Column, ...] | None]) -> list[str]:
    return [name for name in columns if isinstance(name, str) and not is_number(name)]


def _find_matches(pattern: re.Pattern[str], keys: Sequence[str]) -> list[int]:
    return [index for index, key in enumerate(keys) if pattern.fullmatch(key)]


def _get_stem(name: str) -> str:
    return re.sub(r"(?:id|idx|index)$|(?<=.)name$", "", strip_non_alphanumeric(name))


def _get_entity_type(name: str) -> int | None:
    stem = _get_stem(name)
    matches = (i for i, terms in enumerate(_ENTITY_TYPES) if re.fullmatch(f"(?:{terms})s?", stem))
    return next(matches, None)


def _is_relation(name: str) -> bool:
    stem = _get_stem(name)
    is_role = any(pattern.fullmatch(stem) for pattern in (_SOURCE, _TARGET, _PARENT))
    return is_role or re.fullmatch(f"(?:{_RELATIONS})s?", stem) is not None
