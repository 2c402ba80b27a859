"""Online agents that need no training."""
