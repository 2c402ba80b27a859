"""Checkpoints: the file format of trained agents, its migrations, and the pretrained weights."""
