"""Placement of mobile augmented-reality requests on edge clouds. Importing the package registers the environments."""

import gymnasium
import lazy_loader

__version__ = "0.3.0"

for _name, _preset in ("MarPlacement-v0", "paper"), ("MarSessions-v0", "sessions"):
    gymnasium.register(
        _name,
        entry_point="mar_gym.envs.single:PlacementEnv",
        vector_entry_point="mar_gym.envs.vector:PlacementVectorEnv",
        kwargs={"default_scenario": _preset},
    )

# The public names are declared in __init__.pyi, and are imported lazily to keep the startup fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
