"""What the person reads in the host."""

from better_compact.engine.one_shot import Outcome
from better_compact.engine.policy import Reason
from better_compact.engine.report import Report
from better_compact.hosts.pi_family.situation import Situation


def status(outcome: Outcome) -> str | None:
    report = outcome.report
    if outcome.plan is None:
        return None
    return f"Better Compact: {_short(report.tokens_after)} of {_short(report.raw_tokens)} tokens sent"


def compacted(report: Report) -> str:
    if not report.compacted:
        return ""
    opening = "The prompt cache has expired. Compacted" if report.reason == Reason.COLD_CACHE else "Compacted"
    pending = " Summaries are being written." if report.summaries_pending else ""
    return f"{opening} {report.tokens_before:,} to {report.tokens_after:,} tokens. Nothing was lost.{pending}"


def nothing_to_do(report: Report) -> str:
    return f"Nothing to compact: the context holds {report.tokens_after:,} tokens, and what is there must stay."


def report(situation: Situation, outcome: Outcome) -> str:
    now, plan, settings = outcome.report, outcome.plan, situation.loaded.settings
    when = f"compacts at {now.trigger:,}, down to {now.target:,}" if settings.automatic else "compacts only on request"
    rows = [("Context", f"{now.tokens_after:,} tokens")]
    if situation.model.window:
        rows = [("Context", f"{now.tokens_after:,} of {now.window:,} tokens ({now.tokens_after / now.window:.0%})")]
        rows.append(("Preset", f"{settings.preset}: {when}"))
    rows.append(("Cache", _cache(situation)))
    if plan is None:
        rows.append(("Plan", "none"))
    else:
        saved = now.raw_tokens - now.tokens_after
        rows.append(("Plan", f"keeps {saved:,} of {now.raw_tokens:,} tokens out of each request"))
        cut = sum(freed for _, freed in plan.stages)
        rows += [("", f"{name}: {freed / cut:.0%} of the latest cut") for name, freed in plan.stages if freed > 0]
        rows.append(("Archive", plan.transcript))
    if now.summaries or now.summaries_pending or now.summary_spending.calls:
        rows.append(("Summaries", f"{now.summaries} in use, {now.summaries_pending} under way; {now.summary_spending}"))
    rows += [("Settings", str(path)) for path in situation.loaded.files]
    rows += [("Problem", problem) for problem in situation.loaded.problems]
    return "\n".join(["Better Compact", *(f"  {label:<10}{text}" for label, text in rows)])


def _cache(situation: Situation) -> str:
    expiry, settings = situation.expiry, situation.loaded.settings
    if not situation.lifetime:
        return "lifetime not known; set idle.cacheTtlSeconds to compact when idle"
    if expiry is None:
        return "nothing sent yet"
    left = expiry - situation.now
    state = "expired" if left <= 0 else f"{left / 60:.0f} min left" if left >= 90 else f"{left:.0f} s left"
    return f"{state}; idle compaction is {'on' if settings.automatic and settings.idle_enabled else 'off'}"


def _short(tokens: int) -> str:
    return f"{tokens / 1000:.0f}k" if tokens >= 10_000 else f"{tokens / 1000:.1f}k"
