"""A whole host in one folder. One line in `better_compact.registry.HOSTS` adds it:

    "toy": "toy_host",

Then `better-compact install toy` and `doctor` know it. `program.py` stands for somebody else's agent.
"""
