"""The mixed-integer linear program (MILP) and its backends."""
