"""One folder for each program that we serve. What they all offer is in `interface`, and is imported on use.

Claude Code runs its status line on every redraw, and that must not pay for the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from better_compact.hosts.interface import *  # noqa: F403
else:

    def __getattr__(name):
        return getattr(import_module(f"{__name__}.interface"), name)
