"""Rendering of a network and its placements, as text or as an image."""
