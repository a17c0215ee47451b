"""Bayesian calibration of black-box simulators on data from several specimens."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that worker
# processes, which only run the simulator, do not spend seconds importing PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
