"""`lstm-plus` with several slots: a controller that predicts the cost-to-go of each session."""
