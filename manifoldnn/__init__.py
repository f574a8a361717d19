"""Graph neural networks in which geometry is a plug-in."""

import lazy_loader

__version__ = "0.2.0"

# The exports are listed in `__init__.pyi` and imported on first access, so that
# `manifoldnn --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
