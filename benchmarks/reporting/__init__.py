"""Output of results as tables, figures, files and TensorBoard runs."""
