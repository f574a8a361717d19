"""Node, link, edge and graph tasks on one training loop; comparison; saved models."""

import lazy_loader

# The exports are listed in `__init__.pyi` and imported on first access, so that
# the command line reads `Settings` without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
