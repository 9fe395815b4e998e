"""The JSON of each stored object. Every field is spelled here, so that no change to a class changes the bytes.

A decoder raises ValueError for anything but a version that it knows.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from better_compact.core.calibration import Calibration
from better_compact.core.ledger import Balance, Cut, Refetched
from better_compact.core.plan import Edit, Fold, Plan
from better_compact.core.prices import Use
from better_compact.store import LastRequest, SessionRecord


def encode_plan(plan: Plan) -> bytes:
    fields = {
        "version": 1,
        "format": plan.format,
        "stop": plan.stop,
        "digest": plan.digest,
        "tail": plan.tail,
        "edits": [(e.item, e.ref, e.text, (), e.tokens, e.partial) for e in plan.edits],
        "folds": [(f.items, f.ref, f.text, f.tokens, f.rolling, f.summary, f.summarized) for f in plan.folds],
        "notice": plan.notice,
        "notice_tokens": plan.notice_tokens,
        "removed_ref": plan.removed_ref,
        "stages": plan.stages,
        "tokens_before": plan.tokens_before,
        "tokens_after": plan.tokens_after,
        "tokens_saved": plan.tokens_saved,
        "window": plan.window,
        "voids_reasoning": plan.voids_reasoning,
        "transcript": plan.transcript,
        "description": plan.description,
        "without_note": plan.without_note,
    }
    return json.dumps(fields, separators=(",", ":")).encode()


def decode_plan(data: bytes) -> Plan:
    with _fields(data, 1) as fields:
        # The first release left arguments out of calls. Such a plan still says whose its refs are, but fits no format.
        omits_arguments = any(edit[3] for edit in fields["edits"])
        return Plan(
            format="" if omits_arguments else fields["format"],
            stop=fields["stop"],
            digest=fields["digest"],
            tail=fields["tail"],
            edits=tuple(
                Edit(item=item, ref=ref, text=text, tokens=tokens, partial=partial)
                for item, ref, text, _, tokens, partial in fields["edits"]
            ),
            folds=tuple(
                Fold(tuple(items), ref, text, tokens, rolling=rolling, summary=summary, summarized=tuple(summarized))
                for items, ref, text, tokens, rolling, summary, summarized in fields["folds"]
            ),
            notice=fields["notice"],
            notice_tokens=fields["notice_tokens"],
            removed_ref=fields["removed_ref"],
            stages=tuple((name, freed) for name, freed in fields["stages"]),
            tokens_before=fields["tokens_before"],
            tokens_after=fields["tokens_after"],
            tokens_saved=fields["tokens_saved"],
            window=fields["window"],
            voids_reasoning=fields["voids_reasoning"],
            description=fields.get("description", ""),
            without_note=fields.get("without_note", ""),
            transcript=fields["transcript"],
        )


def encode_record(record: SessionRecord) -> bytes:
    return _encode(
        version=3,
        id=record.id,
        transcript=record.transcript,
        project=record.project,
        source=record.source,
        plans=record.plans,
        active=record.active,
        copies=record.copies,
        parents=record.parents,
        shared=record.shared,
        is_whole=record.is_whole,
        pins=record.pins,
        trunk=record.trunk,
        is_trunk_guessed=record.is_trunk_guessed,
        is_paused=record.is_paused,
        quiet_turns=record.quiet_turns,
        note_claim=record.note_claim,
        refusals=record.refusals,
        source_folders=record.source_folders,
        is_only_copy=record.is_only_copy,
    )


def decode_record(data: bytes) -> SessionRecord:
    with _fields(data, 1, 2, 3) as fields:
        is_older = fields["version"] < 3
        note, asked_at = fields.get("note_claim", ("", 0))
        return SessionRecord(
            id=fields["id"],
            transcript=fields["transcript"],
            project=fields["project"],
            source=fields["source"],
            plans=tuple(fields["plans"]),
            active=fields["active"],
            copies=tuple(fields.get("copies", ())),
            parents=tuple(fields.get("parents", ())),
            shared=tuple(fields.get("shared", ())),
            is_whole=bool(fields.get("is_whole")),
            pins=tuple(fields.get("pins", ())),
            trunk=_trunk_by_spelling(fields["id"]) if is_older else fields["trunk"],
            is_trunk_guessed=is_older or bool(fields["is_trunk_guessed"]),
            is_paused=bool(fields.get("is_paused")),
            quiet_turns=int(fields.get("quiet_turns", 0)),
            note_claim=(str(note), float(asked_at)),
            refusals=tuple(fields.get("refusals", ())),
            source_folders=tuple(fields.get("source_folders", ())),
            is_only_copy=bool(fields.get("is_only_copy")),
        )


_OLD_BRANCH = re.compile(r"(.+)~(?:[0-9a-f]{12}|[0-9]{18}|a[\w-]*[0-9a-f]{6})", re.DOTALL)
_OLD_STAND_INS = ("proxy", "langchain", "openai-agents", "pydantic-ai")
"""They stood for the name of a conversation that had none."""


def _trunk_by_spelling(id: str) -> str | None:
    """As the proxy, the frameworks and Claude Code named their branches, before a record said whose it was."""
    branch = _OLD_BRANCH.fullmatch(id)
    return branch[1] if branch and branch[1] not in _OLD_STAND_INS else None


_CALIBRATION = (
    "scale",
    "hidden",
    "first_sent",
    "first_reported",
    "thought",
    "last_sent",
    "last_thoughts",
    "last_reported",
)
"""Version 1 has the first four."""


def encode_last_request(request: LastRequest) -> bytes:
    return _encode(
        version=3,
        at=request.at,
        model=request.model,
        sent=request.sent,
        calibration=[getattr(request.calibration, name) for name in _CALIBRATION],
        thoughts=request.thoughts,
        staying=request.staying,
        reported=request.reported,
        overflowed=request.overflowed,
        instructions=request.instructions,
        windows=request.windows,
    )


def decode_last_request(data: bytes) -> LastRequest:
    with _fields(data, 1, 2, 3) as fields:
        count, digest = fields.get("instructions", (0, ""))
        stated, held = fields.get("windows", (0, 0))
        return LastRequest(
            at=float(fields["at"]),
            model=fields["model"],
            sent=int(fields["sent"]),
            calibration=Calibration(**dict(zip(_CALIBRATION, map(float, fields["calibration"]), strict=False))),
            thoughts=int(fields.get("thoughts", 0)),
            staying=int(fields.get("staying", 0)),
            reported=int(fields.get("reported", 0)),
            overflowed=bool(fields.get("overflowed")),
            instructions=(int(count), str(digest)),
            windows=(int(stated), int(held)),
        )


class StoredSummary(NamedTuple):
    transcript: str
    """The one that it tells of, and is erased with."""
    text: str


def encode_summary(summary: StoredSummary) -> bytes:
    return _encode(version=1, transcript=summary.transcript, text=summary.text)


def decode_summary(data: bytes) -> StoredSummary:
    with _fields(data, 1) as fields:
        if not isinstance(fields["text"], str):
            raise ValueError("a summary with no text")
        return StoredSummary(transcript=str(fields["transcript"]), text=fields["text"])


def encode_cut(cut: Cut) -> bytes:
    sizes = {"before": cut.before, "after": cut.after, "fixed": cut.fixed, "limit": cut.limit}
    later = {"newest_call": cut.newest_call, "refetched": cut.refetched, "is_subscription": cut.is_subscription}
    return _encode(version=1, at=cut.at, reason=cut.reason, **sizes, spent=cut.spent, note=cut.note, **later)


def decode_cut(data: bytes) -> Cut:
    with _fields(data, 1) as fields:
        before, after, fixed, limit = (int(fields[name]) for name in ("before", "after", "fixed", "limit"))
        cut = Cut(float(fields["at"]), str(fields["reason"]), before, after, fixed, limit, float(fields["spent"]))
        return cut._replace(
            newest_call=str(fields.get("newest_call", "")),
            refetched=Refetched(*map(int, fields.get("refetched", ()))),
            is_subscription=bool(fields.get("is_subscription")),
            note=Use(*map(float, fields.get("note", ()))),
        )


def encode_balance(balance: Balance) -> bytes:
    return _encode(version=1, **balance.as_data())


def decode_balance(data: bytes) -> Balance:
    with _fields(data, 1) as fields:
        return Balance.from_data(fields)


def _encode(**fields: object) -> bytes:
    return json.dumps(fields).encode()


@contextmanager
def _fields(data: bytes, *versions: int) -> Iterator[dict[str, Any]]:
    try:
        fields = json.loads(data)
        if fields["version"] not in versions:
            raise ValueError("it was written by a later release")
        yield fields
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error!r})") from error
