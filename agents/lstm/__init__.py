"""`lstm` and `lstm-masked`: supervised imitation of the optimum, as in the paper."""
