"""Lower bounds by Lagrangian relaxation."""
