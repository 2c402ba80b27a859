"""Readers that convert users' files to topologies, traces and user counts.

The entry points are `topology.read_topology`, `trace.read_trace` and `users.read_user_counts`.
"""
