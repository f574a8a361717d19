"""Graph files and named data sets as PyG `Data`, with encoding, statistics and sampling."""

import lazy_loader

# The exports are listed in `__init__.pyi` and imported on first access, so that
# `--help` needs neither pandas nor torch, and `inspect` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
