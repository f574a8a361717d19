"""User-supplied text in a figure."""

from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.transforms import Bbox

# Offsets in points, with the alignment that keeps the text from overlapping its node.
_NAME_POSITIONS = (
    ((0, 4), "center", "bottom"),
    ((0, -4), "center", "top"),
    ((5, 0), "left", "center"),
    ((-5, 0), "right", "center"),
)


def disable_markup(text: Text) -> Text:
    """Stops matplotlib from parsing `text` as mathtext or TeX, and returns it."""
    text.set(parse_math=False, usetex=False)
    return text


def truncate_text(text: str, max_length: int) -> str:
    """Returns `text` as one printable line of at most `max_length` characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def draw_names(axes: Axes, names: Iterable[tuple[str, Sequence[float]]], max_count: int) -> None:
    """Draws up to `max_count` names at their coordinates, in order, skipping overlapping ones."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()  # Resolves the layout, on which the text extents depend.
    occupied: list[Bbox] = []
    for attempt_count, (name, (x, y)) in enumerate(names):
        if len(occupied) >= max_count or attempt_count >= 4 * max_count:
            return
        annotation = axes.annotate(
            truncate_text(name, 28),
            (x, y),
            xytext=(0, 0),
            textcoords="offset points",
            fontsize=10 if attempt_count == 0 else 8,
            bbox={"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.75, "linewidth": 0},
            zorder=5,
            in_layout=False,
        )
        disable_markup(annotation)
        for offset, horizontal, vertical in _NAME_POSITIONS:
            annotation.set(position=offset, ha=horizontal, va=vertical)
            extent = annotation.get_window_extent().padded(4)
            is_inside = axes.bbox.x0 <= extent.x0 and extent.x1 <= axes.bbox.x1
            if is_inside and not extent.count_overlaps(occupied):
                occupied.append(extent)
                break
        else:
            annotation.remove()
