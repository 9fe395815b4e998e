"""A scripted model on loopback that counts tokens and refuses what the real APIs refuse."""

from .reply import Fault, Hang, Reply, Script, ToolCall, Usage
from .request import Block, Refusal, Request, count_tokens, prefix_changes
from .scripts import FULL_NOTE, NOTE, LongTask, Tools, in_order
from .server import ModelServer

__all__ = [
    "FULL_NOTE",
    "NOTE",
    "Block",
    "Fault",
    "Hang",
    "LongTask",
    "ModelServer",
    "Refusal",
    "Reply",
    "Request",
    "Script",
    "ToolCall",
    "Tools",
    "Usage",
    "count_tokens",
    "in_order",
    "prefix_changes",
]
