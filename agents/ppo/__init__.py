"""`ppo`: MaskablePPO with a `PriceNetwork` as its actor."""
