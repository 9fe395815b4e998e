"""What an agent is expected to fetch again after a cut, from what its session and its project have fetched."""

import json
from contextlib import suppress
from hashlib import blake2b

from better_compact.core.ledger import Cut, Refetched
from better_compact.core.policy import Reason
from better_compact.core.text import to_bytes
from better_compact.core.timing import Refetching
from better_compact.errors import StoreError
from better_compact.store import SessionRecord, Store

_PRIOR_CUTS = 2
"""What is known beforehand counts for this many of the session's own cuts, so that one odd cut does not decide."""
_PROJECT_SHARE = 0.2
"""Each cut moves its project's average this far."""


def expected_refetching(store: Store, record: SessionRecord) -> Refetching:
    prior, counted = _of_project(store, record.project), _counted(store.ledger.cuts(record.id))
    cuts = _PRIOR_CUTS + len(counted)
    return Refetching(
        tokens=(_PRIOR_CUTS * prior.tokens + sum(each.tokens for each in counted)) / cuts,
        requests=(_PRIOR_CUTS * prior.requests + sum(each.requests for each in counted)) / cuts,
    )


def tell_the_project(store: Store, record: SessionRecord) -> None:
    """After a cut. The average is only a hint: it may be lost, and goes when the session that wrote it is erased."""
    with suppress(StoreError):
        for latest in _counted(store.ledger.cuts(record.id)[-2:]):
            pairs = zip(_of_project(store, record.project), (latest.tokens, latest.requests), strict=True)
            average = [old + (new - old) * _PROJECT_SHARE for old, new in pairs]
            store.summaries.put(_key(record.project), json.dumps(average), record.transcript)


def _counted(cuts: list[Cut]) -> list[Refetched]:
    """Each cut's entry holds what was fetched again since the cut before it."""
    return [cut.refetched for cut in cuts[1:] if cut.reason != Reason.UNDO]


def _of_project(store: Store, project: str) -> Refetching:
    stored = store.summaries.get(_key(project))
    return Refetching(*json.loads(stored)) if stored else Refetching()


def _key(project: str) -> str:
    return blake2b(to_bytes(project), digest_size=16, person=b"refetching").hexdigest()
