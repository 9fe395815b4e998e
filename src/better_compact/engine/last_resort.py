"""For callers that must send a request even where `LiveSession.prepare` raises, as it does when nothing fits."""

from better_compact.engine.live import LiveSession
from better_compact.formats.base import Patches


def last_valid_patches(live: LiveSession) -> Patches:
    return live.conversation.patches(live.plan if live.plan and live.plan.fits(live.conversation.history) else None)
