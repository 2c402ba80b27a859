"""The versions of the installed software, which results and checkpoints record."""

import contextlib
import importlib.metadata
import platform

from mar_gym import __version__

_LIBRARIES = "gymnasium", "numpy", "numba", "scipy", "highspy", "torch"


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python, mar-gym, its numerical libraries and those `packages` that are installed."""
    versions = {"python": platform.python_version(), "mar-gym": __version__}
    for name in *_LIBRARIES, *packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.setdefault(name, importlib.metadata.version(name))
    return versions
