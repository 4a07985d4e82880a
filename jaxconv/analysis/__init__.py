"""What is done with a trained network: trees on its features, and attacks on it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
