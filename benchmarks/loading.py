"""Times `load` and `inspect` on a large edge list: python benchmarks/loading.py [--edges N]."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from manifoldnn.data import inspect, load

# The file's name, the prefix of each id, and the options of DuckDB's COPY.
FORMATS = {
    "numbers": ("edges.csv", "", "FORMAT csv"),
    "names": ("edges.csv", "user", "FORMAT csv"),
    "spaces": ("edges.txt", "", "FORMAT csv, HEADER false, DELIMITER ' '"),
    "parquet": ("edges.parquet", "user", "FORMAT parquet"),
}


def write_edge_list(directory, format_name, edge_count, node_count):
    """Writes random edges in random order, the worst case for caches. The ids have gaps."""
    name, prefix, copy_options = FORMATS[format_name]
    source, target = (f"'{prefix}' || 7 * (hash(2 * i + {side}) % {node_count})" for side in (0, 1))
    duckdb.execute(
        f"COPY (SELECT {source} AS source, {target} AS target FROM range({edge_count}) AS t(i)) "
        f"TO ? ({copy_options})",
        [str(directory / name)],
    )
    return directory / name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--inspect", action="store_true", help="also time the statistics")
    args = parser.parse_args()
    load("karate")  # Imports torch, which is not part of the measurement.
    for format_name in args.formats:
        with TemporaryDirectory() as directory:
            path = write_edge_list(Path(directory), format_name, args.edges, args.nodes)
            start = time.perf_counter()
            graph = load(path)
            seconds = time.perf_counter() - start
            print(
                f"{format_name:8} {path.stat().st_size / 1e6:5.0f} MB  {graph.num_nodes:,} nodes  "
                f"{graph.num_edges:,} edges  load {seconds:.1f} s"
            )
        if args.inspect:
            start = time.perf_counter()
            inspect(graph)
            print(f"{format_name:8} inspect {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
