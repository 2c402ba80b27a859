"""Agent benchmarking: `evaluate`, `run_study`, `run_benchmark`, `measure_speed`, their reports, and the CLI."""

import lazy_loader

# The public names are listed in __init__.pyi. They are imported lazily, so that `mar-gym --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
