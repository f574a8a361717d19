"""Reads a directory of NumPy files as a graph, through memory maps."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from manifoldnn.data.errors import DataError, format_cause
from manifoldnn.data.graph import SPLIT_NAMES, Graph
from manifoldnn.data.options import ReadOptions

_MASK_KEYS = tuple(f"{name}_mask" for name in SPLIT_NAMES)
_KEYS = ("edge_index", "x", "y", "edge_weight", "edge_y", "edge_attr", *_MASK_KEYS)


def memory_map(path: str | os.PathLike[str]) -> Tensor:
    """Opens a `.npy` file as a tensor of its shape, without reading it.

    Rows are read when they are used, and all processes on a machine share one cached copy.
    The file is never written to. Do not write to the tensor, or change the file while it is open.

    Raises:
        DataError: If the file is not a complete `.npy` file of numbers. Nothing is unpickled.
    """
    try:
        try:
            array = np.lib.format.open_memmap(path, mode="c")
        except OSError:
            # Linux rejects a copy-on-write mapping that is larger than its memory.
            array = np.lib.format.open_memmap(path, mode="r")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array)
    except (ValueError, TypeError, EOFError) as error:
        raise DataError(
            f"{path} is not a complete .npy file of numbers ({format_cause(error)}). "
            "Write it with numpy.save."
        ) from error


def read_numpy_directory(directory: Path, options: ReadOptions) -> Graph:
    """Reads the files that are named after the attributes of a PyG `Data`."""
    files = {path.stem: path for path in sorted(directory.glob("*.npy"))}
    data = Data(**{key: memory_map(files[key]) for key in _KEYS if key in files})
    graph = Graph.from_pyg(
        data,
        name=directory.resolve().name,
        directed=bool(options.directed),
        target_type=options.target_type,
    )
    for key in _MASK_KEYS:
        if key in data and (
            data[key].dtype != torch.bool or data[key].shape[:1] != graph.ids.shape
        ):
            raise DataError(f"{files[key]} must hold {graph.num_nodes} booleans, one per node.")
    graph.files = [files[key].resolve() for key in _KEYS if key in files]
    graph.reading["format"] = "NumPy arrays, memory-mapped"
    if unknown := [path.name for key, path in files.items() if key not in _KEYS]:
        graph.reading["notes"].append(
            f"{directory}: {', '.join(unknown)} not read. The known names are {', '.join(_KEYS)}."
        )
    return graph
