import json

import numpy as np
import pytest

from manifoldnn import Lorentz, Product, Sphere
from manifoldnn.tasks import Settings


def test_settings_round_trip_through_json():
    settings = Settings(geometry=["mixed", "lorentz"], conv_options={"aggr": "mean"}, patience=None)
    restored = Settings.from_json(json.loads(json.dumps(settings.to_json())))
    assert restored == settings and "hidden" in restored.unset_fields


def test_geometry_objects_round_trip_through_json():
    settings = Settings(geometry=[Product(Lorentz(c=2.0), Sphere()), "mixed"])
    restored = Settings.from_json(json.loads(json.dumps(settings.to_json())))
    assert repr(restored.geometry) == repr(settings.geometry)


def test_numpy_scalars_become_python_numbers():
    settings = Settings(hidden=np.int64(8), lr=np.float32(0.5))
    assert json.dumps([settings.hidden, settings.lr]) == "[8, 0.5]"


def test_filled_keeps_the_fields_that_are_set():
    settings = Settings(hidden=32, norm=None).filled(hidden=64, norm="batch", layers=8, lr=0.5)
    assert (settings.hidden, settings.norm, settings.layers, settings.lr) == (32, None, 8, 0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.1}, "no setting 'learning_rate'"),
        ({"conv": "gnc"}, "conv must be one of"),
        ({"geometry": "flat"}, "geometry must be one of"),
        ({"geometry": Lorentz}, "Geometry instance"),
        ({"geometry": ["lorentz"], "layers": 2}, "layers is 2"),
        ({"epochs": 0}, "epochs must be greater than or equal to 1, but is 0"),
        ({"epochs": True}, "epochs must be a valid integer"),
        ({"hidden": 2.5}, "hidden must be a valid integer"),
        ({"lr": float("nan")}, "lr must be"),
        ({"dropout": 1}, "less than 1"),
        ({"curvature": -1}, "curvature must be"),
        ({"norm": "group"}, "norm must be 'auto', 'layer' or 'batch'"),
        ({"conv_options": {"nn": object()}}, "JSON"),
        ({"preset": "hgcn", "conv": "sage"}, "hgcn decides conv"),
        ({"preset": "hgcn", "geometry": "lorentz"}, "hgcn decides geometry"),
        ({"preset": "hybonet", "curvature": 2}, "hybonet decides curvature"),
        ({"folds": 5, "test": 0.2}, "not both"),
        ({"split": "public", "val": 0.2}, "own sizes"),
    ],
)
def test_invalid_settings_raise_one_line_errors(changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        Settings().replace(**changes)
    assert "\n" not in str(caught.value)
