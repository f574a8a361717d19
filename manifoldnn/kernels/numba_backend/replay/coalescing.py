"""Removes copies of columns, by making one of their two buffers a view of the other."""

from collections.abc import Collection, Sequence

from manifoldnn.kernels.numba_backend.replay.launches import Buffer, Launch
from manifoldnn.kernels.numba_backend.replay.operations import OperationList


def coalesce_copies(passes: Sequence[OperationList], results: Collection[Buffer]) -> None:
    """Rewrite the launches of `passes`. The buffers in `results` stay contiguous."""
    launches = [launch for operations in passes for launch in operations.launches]
    pinned = {x.buffer for launch in launches if not launch.recreate for x in launch.get_pointers()}
    pinned.update(results)
    for operations in passes:
        operations.launches = [x for x in operations.launches if not _create_view(x, pinned)]
    for operations in passes:
        operations.launches = [x.recreate() if x.recreate else x for x in operations.launches]


def _create_view(launch: Launch, pinned: Collection[Buffer]) -> bool:
    """Return whether `launch` is a copy that a new view has made unnecessary."""
    if launch.final_copy is None:
        return False
    source, target, width = launch.final_copy
    for view, base in (target.buffer, source), (source.buffer, target):
        is_movable = not (view.address or view.base or view in pinned)
        if is_movable and view.axis == "nodes" and view.width == width:
            view.base = base
            return True
    return False
