"""How much the work still needs each piece of tool traffic."""

from better_compact.history.parts import Kind
from better_compact.ladder.draft import Draft


def rank(draft: Draft) -> list[int]:
    """Old tool traffic that still shows its content, least valuable for its size first."""
    items = draft.items
    live = [i for i in draft.old(Kind.CALL, Kind.EVENT, Kind.RESULT) if draft.shows_content(i)]
    live = [i for i in live if items[i].kind is not Kind.CALL or items[i].result]
    words = draft.goal.keep_words
    return sorted(live, key=lambda i: (any(word in items[i].content.lower() for word in words), i))
