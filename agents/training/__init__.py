"""The `train` function for built-in and user-defined learners, label generation, and validation."""
