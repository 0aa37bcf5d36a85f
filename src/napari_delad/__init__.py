"""Interactive deconvolution of microscopy images.

The public names are listed in __init__.pyi. Each is imported on first use, so that importing the
package does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
