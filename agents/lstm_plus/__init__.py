"""`lstm-plus` with one slot, and `general`: a neural network that predicts resource prices."""
