"""Hermes Agent: a plugin in its own environment, which asks a child in ours."""
