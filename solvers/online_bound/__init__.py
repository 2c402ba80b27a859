"""A lower bound on the expected cost of every agent that cannot observe later slots, by information relaxation."""
