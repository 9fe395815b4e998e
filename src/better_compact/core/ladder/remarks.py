"""Remarks that came as reasoning, and have to leave with it although their steps stay. The notice quotes them."""

from better_compact.core import markup
from better_compact.core.ladder.draft import Draft
from better_compact.core.tokens import estimate_tokens

_MOST_TOKENS, _SHARE = 4_000, 0.05
_LONGEST = 600


class Remarks:
    """Chooses the newest that fit. It does so before the stages run, so that they know the room that it takes."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._quotes: dict[int, str] = {}
        self.tokens = 0
        room = min(_MOST_TOKENS, draft.goal.limit * _SHARE)
        for index in filter(self._may_leave_alone, reversed(draft.history.thoughts)):
            item = draft.items[index]
            quote = markup.quote_ends(markup.SAID, item.part.remark.strip(), _LONGEST, item.ref)
            tokens = estimate_tokens(quote if self._quotes else markup.remarks([quote])) + 1
            if self.tokens + tokens > room:
                break
            self._quotes[index] = quote
            self.tokens += tokens

    def text(self) -> str:
        """Once the stages have run. A record quotes those whose steps were folded."""
        quotes = [quote for index, quote in sorted(self._quotes.items()) if index in self._draft.edits]
        return markup.remarks(quotes) if quotes else ""

    def _may_leave_alone(self, index: int) -> bool:
        draft, item = self._draft, self._draft.items[index]
        if not item.part.remark or index in draft.folded or not (draft.goal.binds_reasoning or index in draft.edits):
            return False
        folds_all_work = draft.goal.drops_all_work and draft.goal.may_fold
        return not folds_all_work or index >= draft.tail or item.step in draft.ranks.kept_steps
