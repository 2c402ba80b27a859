"""Single-slot solvers: a dynamic program, simulated annealing, and the exact solver that combines them."""
