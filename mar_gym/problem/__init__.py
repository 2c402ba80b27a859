"""The placement problem: network, requests, actions, costs, and instances with their file format."""
