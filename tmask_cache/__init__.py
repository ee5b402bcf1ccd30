"""Cache a frozen image model's video tokens once, then train T-Mask probes across camera views.

`__init__.pyi` lists the public names. Each is imported on first use, so the command line starts quickly and stage two
never loads a decoder.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
