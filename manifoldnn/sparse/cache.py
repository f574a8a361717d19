"""Caches of what is derived from users' tensors."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from manifoldnn.kernels.backend import is_tracing
from manifoldnn.kernels.csr import Cache, get_or_compute

_tensor_caches: dict[int, tuple[weakref.ref[Tensor], Cache]] = {}


def get_cached[T](cache: Cache, key: Hashable, compute: Callable[[], T]) -> T:
    """Return `cache[key]`, computed on first use. Nothing is stored while torch is tracing."""
    if key in cache:
        return cache[key]
    return compute() if is_tracing() else get_or_compute(cache, key, compute)


def get_tensor_cache(tensor: Tensor) -> Cache:
    """Return a cache that is freed with `tensor`."""
    key = id(tensor)
    if (entry := _tensor_caches.get(key)) is None:
        # The callback runs no Python code, in which a KeyboardInterrupt would be discarded.
        entry = _tensor_caches[key] = weakref.ref(tensor, partial(_tensor_caches.pop, key)), {}
    return entry[1]


def get_content_cache(
    parent: Cache, key: Hashable, content: tuple[Tensor, ...]
) -> tuple[tuple[Tensor, ...], Cache]:
    """Return a private copy of `content`, and a cache that lasts while the two are equal.

    Content is compared because identity and version counters miss edits made through NumPy.
    """
    copies, cache = parent.get(key, ((), {}))
    if len(copies) != len(content) or not all(map(_is_equal, copies, content, strict=True)):
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            copies = tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in content)
        cache = {}
        parent[key] = copies, cache
    return copies, cache


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and a.dtype == b.dtype and torch.equal(a, b)


def get_version(tensor: Tensor) -> int | None:
    """Return the count of in-place operations on `tensor`, or None if torch keeps none."""
    return None if tensor.is_inference() else tensor._version
