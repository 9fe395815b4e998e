"""One-shot compaction to a hard budget, compatible with ochat's configuration."""

import json
import logging
import os
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from msgspec import structs

from better_compact.core.history import Kind, Part
from better_compact.core.ladder import Proposal
from better_compact.core.plan import Plan, allot, room_for
from better_compact.core.policy import HostState, Options, Preset, Reason
from better_compact.core.text import one_line
from better_compact.engine.earlier_cuts import knowing_own_notes, with_parts
from better_compact.engine.planning import Planning
from better_compact.engine.session import Session
from better_compact.engine.status import Report
from better_compact.errors import DoesNotFit, InvalidInput
from better_compact.formats import apply_patches, read_wire
from better_compact.store.folder import FolderStore
from better_compact.summaries.exchange import Transport
from better_compact.summaries.relevance import is_threshold
from better_compact.summaries.summarizer import Summarizer, as_summarizer, check_wait

_NAME = "context_compaction.json"
_LARGEST = 1_000_000
_log = logging.getLogger("better_compact")

_PER_ITEM = 8

_MOST_ROUNDS = 8
_NEAR_ENOUGH = 0.96
_AIM = 0.985


# The settings of `fit`, from the file that ochat reads.


@dataclass(frozen=True)
class FitConfig:
    """Constructing one reads no file and checks nothing."""

    context_limit: int = 20_000
    relevance_filtering: bool = False
    relevance_threshold: float = 0.5

    def is_valid(self) -> bool:
        return not self.problems()

    def problems(self) -> list[str]:
        limit = self.context_limit
        rules = {
            "context_limit": (type(limit) is int and limit > 0, "a positive integer"),
            "relevance_filtering": (isinstance(self.relevance_filtering, bool), "true or false"),
            "relevance_threshold": (is_threshold(self.relevance_threshold), "a number from 0 to 1"),
        }
        return [
            f"{name} must be {wanted}, not {one_line(repr(getattr(self, name)), 40)}"
            for name, (is_met, wanted) in rules.items()
            if not is_met
        ]

    @staticmethod
    def search_paths() -> list[Path]:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return [config / "ochat" / _NAME, Path.home() / ".ochat" / _NAME]

    @classmethod
    def load(cls, paths: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None = None) -> Self:
        """From the first valid file of `paths`, or of the search paths. The defaults if there is none.

        A file that exists and is skipped gets a warning on the `better_compact` logger.
        """
        paths = cls.search_paths() if paths is None else [paths] if isinstance(paths, str | os.PathLike) else paths
        for path in map(Path, paths):
            try:
                document = _document_in(path)
                config = cls(**{each.name: document[each.name] for each in fields(cls) if each.name in document})
                if not (cause := "; ".join(config.problems())):
                    return config
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                cause = f"it cannot be read ({error.strerror})"
            except json.JSONDecodeError as error:
                cause = f"it is not plain JSON, which has no comments or trailing commas ({error})"
            except UnicodeDecodeError:
                cause = "its encoding must be UTF-8"
            except RecursionError:
                cause = "it nests too deeply"
            except ValueError as error:
                cause = str(error)
            _log.warning("Skipped %s: %s.", path, cause)
        return cls()


def _document_in(path: Path) -> dict[str, Any]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST:
        raise ValueError(f"it must be a plain file of at most {_LARGEST:,} bytes")
    document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats, parse_constant=_refuse)
    if not isinstance(document, dict):
        raise ValueError("it must hold an object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the duplicate key {one_line(key, 40)!r}")
    return dict(pairs)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a finite number")


# The size rule of `fit`. It is a local rule, and no provider's count.


def sizes_of(items: Sequence[Any]) -> list[int]:
    """For each item, the exact o200k_base count of its compact JSON, plus eight."""
    try:
        texts = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in items]
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The history must be plain JSON data ({error}).") from None
    return [count + _PER_ITEM for count in _counts(texts)]


def weighed(part: Part) -> Part:
    """Under this rule a picture or encrypted reasoning costs what its base64 does, which the ladder must know."""
    if not part.attachments:
        return part
    counts = _counts(attachment.data for attachment in part.attachments)
    attachments = zip(part.attachments, counts, strict=True)
    return structs.replace(
        part, attachments=tuple(attachment._replace(tokens=count) for attachment, count in attachments)
    )


def _counts(texts: Iterable[str]) -> list[int]:
    from toktok import batch_count  # type: ignore[import-untyped]

    # Half of a character counts as the escape that JSON writes for it.
    whole = [text.encode("utf-8", "backslashreplace").decode() for text in texts]
    return list(batch_count(whole, "o200k_base", threads=1))


# Finds the mildest plan whose exact size meets a budget. The ladder only estimates, so it is aimed and measured.


class _Found(NamedTuple):
    proposal: Proposal
    size: int


@dataclass(frozen=True)
class _Search:
    planning: Planning
    limit: int

    @cached_property
    def raw_sizes(self) -> list[int]:
        return sizes_of(self.planning.conversation.messages)

    def sizes(self, plan: Plan | None) -> list[int]:
        """For each message of the raw history, the exact size of what stands in its place."""
        sizes = list(self.raw_sizes)
        for at, messages in self.planning.conversation.patches(plan).items() if plan else ():
            sizes[at] = sum(sizes_of(messages))
        return sizes

    def mildest(self, summary_room: int) -> _Found:
        """Leaves `summary_room` free beside records that deserve a summary, where the budget allows."""
        history = self.planning.conversation.history
        best, too_mild, enough = None, history.tokens, 0
        target = int(history.tokens * _AIM * self.limit / sum(self.raw_sizes))
        for _ in range(_MOST_ROUNDS):
            if not enough < target < too_mild:
                target = (enough + too_mild) // 2
            found = self._aimed_at(target)
            if found is None:
                too_mild = target
                continue
            needed = found.size + (summary_room if allot(history, found.proposal.plan.folds, summary_room) else 0)
            if needed > self.limit:
                too_mild = target
            elif needed >= self.limit * _NEAR_ENOUGH:
                return found
            else:
                best, enough = found, target
            target = int(target * _AIM * self.limit / needed)
        if best or summary_room:
            return best or self.mildest(0)
        found = self._aimed_at(0)
        if found is None or found.size > self.limit:
            raise self._does_not_fit(found)
        return found

    def _aimed_at(self, target: int) -> _Found | None:
        policy = replace(self.planning.policy, options=replace(self.planning.policy.options, target_tokens=target))
        proposal = replace(self.planning, policy=policy, summarizer=None).propose(Reason.MANUAL)
        return proposal and _Found(proposal, sum(self.sizes(proposal.plan)))

    def _does_not_fit(self, smallest: _Found | None) -> DoesNotFit:
        plan = smallest.proposal.plan if smallest and smallest.size < sum(self.raw_sizes) else None
        items, sizes = self.planning.conversation.history.items, self.sizes(plan)
        names = {Kind.SYSTEM: "system and developer instructions", Kind.PROMPT: "the person's messages"}
        fixed = {item.place.message: names[item.kind] for item in items if item.kind in names}
        parts = Counter[str]()
        for at, name in fixed.items():
            # A record of ours may stand beside it.
            parts[name] += min(sizes[at], self.raw_sizes[at])
        parts["the latest step and archive records"] = sum(sizes) - parts.total()
        named = ", ".join(f"{name} {size:,}" for name, size in parts.most_common() if size)
        return DoesNotFit(
            f"The history takes {sum(self.raw_sizes):,} tokens and cannot be brought below {sum(sizes):,} ({named}), "
            f"but context_limit is {self.limit:,}. Nothing was written. Raise the limit, or shorten the largest part."
        )


# `fit` itself.


class Fitted(list[Any]):
    """The history. Items that needed no change are the caller's own objects."""

    def __init__(self, items: Iterable[Any], report: Report) -> None:
        super().__init__(items)
        self.report = report
        """Its sizes before and after are exact, by the rule of `fit`."""


def fit(
    history: Sequence[Any],
    context_limit: int | None = None,
    *,
    config: FitConfig | None = None,
    format: str | None = None,
    model: str | None = None,
    summarizer: Summarizer | Transport | None = None,
    concurrency: int = 4,
    wait: float = 120,
    session: str | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Bring a history within a hard budget, or raise DoesNotFit. All that is removed is archived first.

    `config` defaults to `FitConfig.load()`, and `context_limit` overrides its limit. `format` is detected.
    `model` is the one that will read the result, which matters where it binds its reasoning to the prefix.
    A `summarizer` gets `wait` seconds. Calls with one `session` share a transcript.
    """
    config = FitConfig.load() if config is None else config
    config = config if context_limit is None else replace(config, context_limit=context_limit)
    if problems := config.problems():
        raise InvalidInput(f"{'; '.join(problems)}.")
    check_wait(wait)
    limit, store = config.context_limit, FolderStore(home)
    conversation = read_wire(history, format, lambda found: with_parts(knowing_own_notes(found, store), weighed))
    options = Options(
        preset=Preset(trigger_percent=100, summarizer_concurrency=concurrency),
        target_tokens=limit,
        relevance_threshold=config.relevance_threshold if config.relevance_filtering else None,
    )
    id = session or f"fit {conversation.history.digest(len(conversation.history.items))}"
    held = Session(store, id, conversation.format, options=options, summarizer=as_summarizer(summarizer))
    held.conversation = conversation
    planning = held.planning(HostState(window=limit, model=model))
    search = _Search(planning, limit)

    before = sum(search.raw_sizes)
    plan = _compact(held, search, wait) if before > limit else None
    report = planning.report(None, plan, Reason.MANUAL, *held.warnings.take())
    report = replace(report, raw_tokens=before, tokens_before=before, tokens_after=sum(search.sizes(plan)))
    for warning in report.warnings:
        _log.warning(warning)
    return Fitted(apply_patches(history, conversation.patches(plan) if plan else {}), report)


def _compact(session: Session, search: _Search, wait: float) -> Plan:
    planning = search.planning
    room = room_for(search.limit) if planning.summarizer else 0
    proposal, size = search.mildest(room)
    room = min(room, search.limit - size)
    plan = session.commit(planning, proposal, room, wait)
    # The room is an estimate. With none at all, the plan is the one that was measured.
    while (excess := sum(search.sizes(plan)) - search.limit) > 0:
        room = max(room - excess - room // 10, 0)
        plan = planning.summaries.placed(plan, room)
    planning.vouch_for(plan)
    return plan
