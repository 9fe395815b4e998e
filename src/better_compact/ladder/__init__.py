"""Decides what to remove. Pure: it knows no format, host, disk, clock or network."""
