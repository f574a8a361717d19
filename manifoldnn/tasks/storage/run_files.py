"""The files of one training run, and the rules for which existing files it may replace.

Each file records the id of the run that wrote it. A run replaces only its own files, unless
`overwrite` is set. Even then, an unfinished model never replaces a finished one.
"""

import os
import uuid
from pathlib import Path

from manifoldnn.data import ReadOptions
from manifoldnn.tasks.storage.atomic_write import PathLike, check_destination
from manifoldnn.tasks.storage.migration import FORMAT_1_READ_OPTIONS
from manifoldnn.tasks.storage.model_file import (
    CHECKPOINT_FORMAT,
    MODEL_FORMAT,
    ModelFile,
    ModelFileError,
    read_description,
    read_model_file,
    write_model_file,
)


class RunFiles:
    """The model file `out`, its checkpoint, and the file for an unfinished model.

    Args:
        out: The path of the model.
        overwrite: Whether the run may replace files that it did not write.
        resume: Whether to continue the run in an existing checkpoint.

    Raises:
        OSError: If a file is not writable, or belongs to another run.
    """

    def __init__(self, out: PathLike, overwrite: bool, resume: bool) -> None:
        self.model_path, self.checkpoint_path = Path(out), get_checkpoint_path(out)
        self._fallback_path, self._overwrite = Path(f"{os.fspath(out)}.unfinished"), overwrite
        has_checkpoint = self.checkpoint_path.is_file()
        if has_checkpoint and not (resume or overwrite):
            raise FileExistsError(
                f"{self.checkpoint_path} holds an unfinished run. Continue it with --resume, or "
                "start again with --force (resume=True or overwrite=True in Python)."
            )
        self.is_resuming = resume and has_checkpoint
        self._run_id = uuid.uuid4().hex
        if self.is_resuming:
            description = read_description(self.checkpoint_path, CHECKPOINT_FORMAT)
            self._run_id = description.get("run_id") or self._run_id
        check_destination(out, overwrite or self._owns_file(self.model_path))
        check_destination(self.checkpoint_path, has_checkpoint)
        self._may_replace_checkpoint = overwrite

    def read_checkpoint(self) -> ModelFile:
        """Reads the checkpoint."""
        return read_model_file(self.checkpoint_path, CHECKPOINT_FORMAT)

    def write_checkpoint(self, content: ModelFile) -> None:
        """Writes the checkpoint, unless another run has replaced it since the first write."""
        path = self.checkpoint_path
        overwrite = self._may_replace_checkpoint or self._owns_file(path, CHECKPOINT_FORMAT)
        self._write_file(path, content, overwrite, CHECKPOINT_FORMAT)
        self._may_replace_checkpoint = False

    def write_unfinished_model(self, content: ModelFile) -> Path:
        """Writes to `out`, or to `<out>.unfinished` if `out` must be kept. Returns the path."""
        content.description["history"]["stopped"] = "interrupted"
        path = self.model_path
        if os.path.lexists(path) and not self._is_replaceable(path):
            path = self._fallback_path
        self._write_file(path, content, self._is_replaceable(path))
        return path

    def write_finished_model(self, content: ModelFile) -> None:
        """Writes `out`, and deletes the run's other files."""
        overwrite = self._overwrite or self._owns_file(self.model_path)
        self._write_file(self.model_path, content, overwrite)
        self.delete_checkpoint()
        if self._is_replaceable(self._fallback_path):
            self._fallback_path.unlink(missing_ok=True)

    def delete_checkpoint(self) -> None:
        """Deletes the checkpoint if this run wrote it."""
        if self._owns_file(self.checkpoint_path, CHECKPOINT_FORMAT):
            self.checkpoint_path.unlink(missing_ok=True)

    def _write_file(
        self, path: Path, content: ModelFile, overwrite: bool, file_format: str = MODEL_FORMAT
    ) -> None:
        content = content._replace(description=content.description | {"run_id": self._run_id})
        write_model_file(path, content, overwrite=overwrite, file_format=file_format)

    def _owns_file(self, path: Path, file_format: str = MODEL_FORMAT) -> bool:
        try:
            return read_description(path, file_format).get("run_id") == self._run_id
        except ModelFileError, OSError:
            return False

    def _is_replaceable(self, path: Path) -> bool:
        """Whether `path` is this run's model or, with `overwrite`, any unfinished model."""
        try:
            description = read_description(path)
        except ModelFileError, OSError:
            return False
        is_unfinished = description.get("history", {}).get("stopped") == "interrupted"
        return description.get("run_id") == self._run_id or (self._overwrite and is_unfinished)


def get_checkpoint_path(out: PathLike) -> Path:
    """Returns the checkpoint path of the run that writes the model `out`."""
    return Path(f"{os.fspath(out)}.checkpoint")


def check_outputs(out: PathLike, overwrite: bool, resume: bool) -> None:
    """Raises `OSError` if a run could not write its files, or would replace another run's."""
    RunFiles(out, overwrite, resume)


def get_resume_read_options(out: PathLike) -> ReadOptions | None:
    """Returns the defaults with which a format-1 checkpoint's data was read, if `out` has one."""
    path = get_checkpoint_path(out)
    if path.is_file() and read_description(path, CHECKPOINT_FORMAT)["requested_settings"] is None:
        return ReadOptions.from_json(FORMAT_1_READ_OPTIONS)
    return None
