"""Solvers for multi-slot episodes, based on per-slot unit prices and per-session shortest paths."""
