"""Joins formats, the ladder and the store. It decides when to plan, and archives before a plan is used."""
