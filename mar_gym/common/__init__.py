"""Shared utilities: errors, limits, file I/O, JIT compilation, worker pools and loading of user code."""
