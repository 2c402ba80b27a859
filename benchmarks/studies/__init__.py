"""Studies: sweeps over scenarios, agents and training seeds, and their reports."""
