"""A conversation as immutable items, whatever format it came in."""
