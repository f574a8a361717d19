"""Converts the descriptions in format-1 files, which version 0.1 wrote, to the current format."""

from typing import Any

from manifoldnn.serialization import Json

FORMAT_1_RUN_ID = "format-1"
"""The run id of every format-1 checkpoint, and of the unfinished model that accompanies it."""

FORMAT_1_SETTINGS: dict[str, Json] = {
    "input_dropout": 0.0,
    "frequencies": 0,
    "smoothing": 0,
    "consistency": 0.0,
    "search": False,
    "time_limit": None,
    "positive_class": None,
    "lr_decay": 1.0,
    "restart": 0.1,
    "direction": "forward",
    "node_vectors": False,
    "degree_features": False,
    "label_inputs": False,
    "use_edge_features": False,
    "decoder": "neighbours",
    "loss": "binary",
}
"""For each `Settings` field that a format-1 file may lack, the value that version 0.1 implied."""

FORMAT_1_READ_OPTIONS = {
    "bipartite": False,
    "weight": False,
    "split_column": False,
    "node_attributes": False,
}
"""The read options that disable the inference that version 0.1 did not perform."""


def migrate_model(description: dict[str, Any]) -> dict[str, Any]:
    """Returns the current form of a format-1 model's description."""
    read_options = FORMAT_1_READ_OPTIONS | {"directed": description["directed"]}
    if description["weighted"]:
        del read_options["weight"]
    is_unfinished = description["history"]["stopped"] == "interrupted"
    return description | {
        "settings": FORMAT_1_SETTINGS | description["settings"],
        "read_options": read_options,
        "evaluation": {},
        "search": {},
        "structure_digest": None,
        "run_id": FORMAT_1_RUN_ID if is_unfinished else None,
    }


def migrate_checkpoint(description: dict[str, Any]) -> dict[str, Any]:
    """Returns the current form of a format-1 checkpoint's description."""
    settings = dict(description["run"])
    data_digest = settings.pop("the data")
    # The default metric of the link task has changed, and the learning curve must not.
    settings["metric"] = description["history"]["metric"]
    return {
        "run_id": FORMAT_1_RUN_ID,
        "data_digest": data_digest,
        "requested_settings": None,
        "settings": FORMAT_1_SETTINGS | settings,
        "search_state": None,
        "training_state": {
            "history": description["history"],
            "last_improved_epoch": description["last_gain"],
            "batch_count": description["batches"],
            "item_count": description["items"],
            "loss_sum": description["loss"],
        },
    }
