"""The container of models, checkpoints and embeddings: safetensors with a JSON description.

Reading a file unpickles nothing and runs no code.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from manifoldnn.tasks.storage.atomic_write import PathLike, atomic_write
from manifoldnn.tasks.storage.migration import migrate_checkpoint, migrate_model

MODEL_FORMAT = "manifoldnn"
CHECKPOINT_FORMAT = "manifoldnn checkpoint"
FORMAT_VERSION = 2

_MIGRATIONS = {MODEL_FORMAT: migrate_model, CHECKPOINT_FORMAT: migrate_checkpoint}
# Node ids are stored as a tensor of JSON bytes, because safetensors limits its header to 100 MB.
_IDS_KEY = "__ids__"


class ModelFileError(ValueError):
    """A file is not a saved model that this version can read."""


class ModelFile(NamedTuple):
    """The content of a file.

    Attributes:
        tensors: Tensors by name.
        description: JSON values, in the current format version.
        ids: Node ids, if the tensors include a row per node.
    """

    tensors: dict[str, Tensor]
    description: dict[str, Any]
    ids: list[str] | None = None


def write_model_file(
    path: PathLike, content: ModelFile, *, overwrite: bool, file_format: str = MODEL_FORMAT
) -> None:
    """Writes `content` atomically, with a checksum."""
    # Layers that share a geometry share its storage, which safetensors rejects.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in content.tensors.items()
    }
    if content.ids is not None:
        tensors[_IDS_KEY] = to_byte_tensor(json.dumps(content.ids).encode())
    metadata = {
        "format": file_format,
        "format_version": str(FORMAT_VERSION),
        "model": json.dumps(content.description, allow_nan=False),
    }
    metadata["sha256"] = _compute_checksum(metadata, tensors)
    with atomic_write(path, overwrite) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def read_model_file(path: PathLike, file_format: str = MODEL_FORMAT) -> ModelFile:
    """Reads a file of any format version, and verifies its checksum."""
    with _open_file(path, file_format) as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata.get("sha256") != _compute_checksum(metadata, tensors):
        raise ModelFileError(f"{path} is damaged: its content does not match its checksum.")
    ids = json.loads(tensors.pop(_IDS_KEY).numpy().tobytes()) if _IDS_KEY in tensors else None
    return ModelFile(tensors, _parse_description(path, metadata), ids)


def read_description(path: PathLike, file_format: str = MODEL_FORMAT) -> dict[str, Any]:
    """Reads only the description of a file, without verifying the checksum."""
    with _open_file(path, file_format) as file:
        return _parse_description(path, file.metadata())


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Calls `load_state_dict`, but rejects casts between integer and floating-point tensors.

    The checksum of format 1 does not cover dtypes, so this is what detects a damaged one.
    """
    for name, expected in network.state_dict().items():
        if name in weights and weights[name].is_floating_point() != expected.is_floating_point():
            raise ValueError(f"{name} has dtype {weights[name].dtype}, expected {expected.dtype}.")
    network.load_state_dict(weights)


def to_byte_tensor(content: bytes) -> Tensor:
    """Returns a copy of non-empty `content` as a `uint8` vector."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@contextmanager
def _open_file(path: PathLike, file_format: str) -> Iterator[safe_open]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {_get_format_name(file_format)} file {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            _check_format(path, file.metadata() or {}, file_format)
            yield file
    except SafetensorError as error:
        format_name = _get_format_name(file_format)
        raise ModelFileError(
            f"{path} is truncated, or is not a saved {format_name} ({error})."
        ) from error


def _get_format_name(file_format: str) -> str:
    return file_format.removeprefix(MODEL_FORMAT).strip() or "model"


def _check_format(path: PathLike, metadata: dict[str, str], expected_format: str) -> None:
    file_format, version = metadata.get("format"), metadata.get("format_version")
    format_name = _get_format_name(expected_format)
    if file_format == CHECKPOINT_FORMAT != expected_format:
        raise ModelFileError(f"{path} is a checkpoint, not a model. Finish its run with --resume.")
    if file_format != expected_format:
        raise ModelFileError(
            f"{path} is not a manifoldnn {format_name} file: its format is {file_format!r}."
        )
    if version != str(FORMAT_VERSION) and not (version == "1" and file_format in _MIGRATIONS):
        raise ModelFileError(
            f"{path} has format version {version!r}, but this manifoldnn reads versions up to "
            f"{FORMAT_VERSION}. Upgrade manifoldnn."
        )


def _parse_description(path: PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    try:
        description = dict(json.loads(metadata["model"]))
        if metadata["format_version"] == "1":
            return _MIGRATIONS[metadata["format"]](description)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is damaged: invalid description ({error!r}).") from error
    return description


def _compute_checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(metadata.get("model", "").encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        if metadata["format_version"] != "1":
            digest.update(f":{tensor.dtype}:{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
