"""The JSON form of geometries, templates and their arguments, for saved files.

The command line imports this module before it needs torch, so torch is imported inside functions.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from manifoldnn.registry import CONVS, GEOMETRIES, Registry

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None


def to_json(value: object) -> Json:
    """Return the JSON form of a geometry, a template, plain data, or any nesting of these.

    A geometry is stored as its constructor call; its learned parameters are in the `state_dict`.
    A geometry object that occurs several times is stored once, so that it stays shared.

    Raises:
        ValueError: If a class is not registered, or a value has no JSON form.
    """
    import numpy as np
    import torch

    from manifoldnn.geometry import Geometry

    indices: dict[Geometry, int] = {}

    def encode_call[T](
        registry: Registry[T], cls: type, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Json:
        if (name := registry.get_name(cls)) is None:
            raise ValueError(
                f"{cls.__qualname__} cannot be saved, because it is not registered. Decorate the "
                f'class with @manifoldnn.register_{registry.kind}("{cls.__name__.lower()}").'
            )
        call = {"type": registry.kind, "name": name, "args": encode_value(list(args))}
        call["kwargs"] = {key: encode_value(item) for key, item in kwargs.items()}
        is_builtin = cls.__module__.partition(".")[0] == "manifoldnn"
        return call if is_builtin else call | {"module": cls.__module__}

    def encode_value(value: object) -> Json:
        match value:
            case np.generic():
                return encode_value(value.item())
            case float() if not math.isfinite(value):
                return {"type": "float", "value": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [encode_value(item) for item in value]
            case tuple():
                return {"type": "tuple", "items": encode_value(list(value))}
            case dict():
                return {"type": "dict", "items": encode_value(list(map(list, value.items())))}
            case torch.Tensor() if not value.requires_grad:
                dtype = str(value.dtype).removeprefix("torch.")
                return {"type": "tensor", "dtype": dtype, "items": encode_value(value.tolist())}
            case Geometry() if value in indices:
                return {"type": "reference", "index": indices[value]}
            case Geometry():
                call = encode_call(GEOMETRIES, type(value), *value.get_arguments())
                indices[value] = len(indices)
                return call
            case type() if issubclass(value, torch.nn.Module) and not issubclass(value, Geometry):
                return encode_call(CONVS, value, (), {})
            case partial(func=type() as cls):
                return encode_call(CONVS, cls, value.args, value.keywords)
        raise ValueError(
            f"{value!r} cannot be saved, because it has no JSON form. A template must be a "
            "registered class, and constructor arguments must be numbers, strings, constant "
            "tensors, registered geometries, or lists, tuples and dicts of these."
        )

    return encode_value(value)


def from_json(data: Json) -> Any:
    """Rebuild the value that `to_json` encoded, from registered classes only.

    No module that `data` names is imported.

    Raises:
        UnknownNameError: If a geometry or template is not registered in this process.
        ValueError: If `data` is malformed, or a constructor rejects its arguments.
    """
    import torch

    from manifoldnn.geometry import Geometry

    geometries: list[Geometry] = []

    def decode_value(data: Any) -> Any:
        match data:
            case None | bool() | int() | float() | str():
                return data
            case list():
                return [decode_value(item) for item in data]
            case {"type": "float", "value": str(text)}:
                return float(text)
            case {"type": "tuple", "items": list(items)}:
                return tuple(decode_value(items))
            case {"type": "dict", "items": list(items)}:
                return dict(decode_value(items))
            case {"type": "tensor", "dtype": str(dtype), "items": items} if dtype in vars(torch):
                return torch.tensor(decode_value(items), dtype=vars(torch)[dtype])
            case {"type": "reference", "index": int(index)} if 0 <= index < len(geometries):
                return geometries[index]
            case {
                "type": "geometry" | "conv" as kind,
                "name": str(name),
                "args": list(args),
                "kwargs": dict(kwargs),
            }:
                args = decode_value(args)
                kwargs = {key: decode_value(item) for key, item in kwargs.items()}
                if kind == "conv":
                    template = CONVS.get_class(name, data.get("module"))
                    return partial(template, *args, **kwargs) if args or kwargs else template
                geometries.append(GEOMETRIES.get_class(name, data.get("module"))(*args, **kwargs))
                return geometries[-1]
        raise ValueError(f"{data!r:.200} is not the JSON form of a geometry, template or argument.")

    try:
        return decode_value(data)
    except TypeError as error:
        raise ValueError(f"A saved geometry or template has invalid arguments: {error}") from error
