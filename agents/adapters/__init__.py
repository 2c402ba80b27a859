"""Adapters from user objects and third-party models to the agent protocols."""
