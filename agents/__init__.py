"""Agents: their interfaces, the built-in agents, rollouts, labelling and training."""

import lazy_loader

# __init__.pyi lists the public names. They are imported lazily, since some require torch or Stable-Baselines3.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
