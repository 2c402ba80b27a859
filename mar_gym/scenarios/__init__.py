"""Scenario configuration, and the construction of networks and episode samplers from it."""
