"""A made-up Claude Code session: a day's work on an invoicing service, with its pauses. Always the same."""

import random
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from better_compact.files.reading import encode
from better_compact.formats import Message
from better_compact.hosts.claude_code.format import FORMAT, uuid_from

# Writes a conversation down as Claude Code does.

_SYSTEM_TOKENS = 15_000
_CACHE_LIFETIME = timedelta(minutes=5)


class Call(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    output: str | list[dict[str, Any]]
    failed: bool = False
    seconds: float = 1


class Recorder:
    def __init__(self, session: str, folder: str, model: str = "claude-sonnet-4-5") -> None:
        self.entries: list[Message] = []
        self.leaf: str | None = None
        self._setting = {"isSidechain": False, "cwd": folder, "sessionId": session, "version": "2.1.358"}
        self._model = model
        self._now = self._last_request = datetime(2026, 3, 10, 9, 2, tzinfo=UTC)
        self._tokens, self._cached = _SYSTEM_TOKENS, 0

    def pause(self, minutes: float) -> None:
        self._now += timedelta(minutes=minutes)

    def prompt(self, text: str) -> None:
        self.add("user", message={"role": "user", "content": text})

    def reply(self, text: str = "", *calls: Call, thinking: str = "") -> None:
        """One line for each block, and one for each result, whose parent is its own call."""
        number, usage = len(self.entries), self._request()
        blocks: list[dict[str, Any]] = [
            *([{"type": "thinking", "thinking": thinking, "signature": f"made-up-{number}"}] if thinking else []),
            *([{"type": "text", "text": text}] if text else []),
            *(
                {"type": "tool_use", "id": f"toolu_{number}_{at}", "name": call.tool, "input": call.arguments}
                for at, call in enumerate(calls)
            ),
        ]
        shared = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": self._model, "usage": usage}
        shared["stop_reason"] = "tool_use" if calls else "end_turn"
        lines = [self.add("assistant", message=shared | {"content": [block]}) for block in blocks]
        for call, line in zip(calls, lines[len(lines) - len(calls) :], strict=True):
            self._now += timedelta(seconds=call.seconds)
            result = {"type": "tool_result", "tool_use_id": line["message"]["content"][0]["id"], "content": call.output}
            content = [result | {"is_error": True} if call.failed else result]
            self.add("user", parentUuid=line["uuid"], message={"role": "user", "content": content})

    def add(self, kind: str, **fields: Any) -> Message:
        uuid = uuid_from(f"{self._setting['sessionId']} {len(self.entries)}")
        stamp = self._now.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        entry = {"parentUuid": self.leaf, "type": kind, "uuid": uuid, "timestamp": stamp, **self._setting, **fields}
        self.entries.append(entry)
        self.leaf = uuid
        self._tokens += sum(part.tokens for part in FORMAT.parts(entry))
        return entry

    def data(self) -> bytes:
        return b"".join(encode(entry) + b"\n" for entry in self.entries)

    def _request(self) -> dict[str, int]:
        cached = self._cached if self._now - self._last_request < _CACHE_LIFETIME else 0
        self._last_request, self._cached = self._now, self._tokens
        self._now += timedelta(seconds=14)
        return {
            "input_tokens": 3,
            "cache_creation_input_tokens": self._tokens - cached - 3,
            "cache_read_input_tokens": cached,
            "output_tokens": 180,
        }


# The made-up project: its source files, and what its tools print.

FOLDER = "/home/dev/tallybook"
_VERBS = ("load", "validate", "apply", "settle", "reconcile", "summarize", "export", "adjust", "void", "schedule")
_ASPECTS = ("totals", "lines", "discounts", "history", "balance", "period", "batch", "draft", "references")
_FIELDS = ("net_amount", "tax_amount", "due_on", "issued_on", "currency", "customer_id", "external_ref", "status")
_BODIES = (
    """\
    rows = session.scalars(select({Noun}).where({Noun}.account_id == account.id).order_by({Noun}.{a}))
    grouped: dict[str, list[{Noun}]] = defaultdict(list)
    for row in rows:
        if row.{b} is None:
            log.warning("{noun} %s has no {b}; skipping", row.id)
            continue
        grouped[str(row.{b})].append(row)
    return Outcome(changed=[], groups=dict(grouped))""",
    """\
    {noun} = session.get({Noun}, account.current_{noun}_id, with_for_update=True)
    if {noun} is None:
        raise NotFound(f"Account {{account.id}} has no open {noun}")
    if {noun}.locked_at and {noun}.locked_at < clock.now() - timedelta(days={n}):
        raise PeriodClosed({noun}.id, {noun}.locked_at)
    before = {noun}.{a}
    {noun}.{a} = rules.for_account(account).{verb}({noun}.{a}, {noun}.{b})
    audit.record(session, "{noun}.{verb}", subject={noun}.id, before=before, after={noun}.{a})
    return Outcome(changed=[{noun}.id])""",
    """\
    changed = []
    for page in paginate(session, {Noun}, account_id=account.id, size={n}0):
        stale = [row for row in page if row.{a} != row.expected_{a}]
        for row in stale:
            row.{a}, row.updated_at = row.expected_{a}, clock.now()
            events.publish("{noun}.changed", id=row.id, field="{a}", {b}=row.{b})
        changed += [row.id for row in stale]
        session.flush()
    metrics.count("{noun}.{verb}", len(changed))
    return Outcome(changed=changed)""",
)


def read(module: str) -> Call:
    numbered = (f"{number:>6}\t{line}" for number, line in enumerate(_source(module).split("\n"), 1))
    return Call("Read", {"file_path": path_of(module)}, "\n".join(numbered))


def edit(module: str, old: str, new: str) -> Call:
    arguments = {"file_path": path_of(module), "old_string": old, "new_string": new}
    return Call("Edit", arguments, f"The file {path_of(module)} has been updated successfully.")


def grep(field: str, modules: list[str]) -> Call:
    hits = (
        f"{path_of(module)}:{number}:{line}"
        for module in modules
        for number, line in enumerate(_source(module).split("\n"), 1)
        if field in line
    )
    return Call("Grep", {"pattern": field, "path": f"{FOLDER}/tallybook", "output_mode": "content"}, "\n".join(hits))


def run_tests(modules: list[str], failing: str = "", error: str = "") -> Call:
    names = [f"tests/test_{_noun(module)}s.py::test_{name}" for module in modules for name in _functions(module)]
    lines = ["============ test session starts ============", f"collected {len(names) + bool(failing)} items", ""]
    lines += [f"{name} PASSED [{100 * at // len(names):>3}%]" for at, name in enumerate(names, 1)]
    if failing:
        lines += ["", "================= FAILURES =================", f"E   {error}", "", f"FAILED {failing} - {error}"]
    lines.append(f"====== {'1 failed, ' if failing else ''}{len(names)} passed in {len(names) / 9:.2f}s ======")
    output = "\n".join(["Exit code 1", *lines] if failing else lines)
    return Call("Bash", {"command": "pytest -v", "description": "Run the tests"}, output, bool(failing), seconds=25)


def path_of(module: str) -> str:
    return f"{FOLDER}/tallybook/{module}.py"


def _noun(module: str) -> str:
    return module.rpartition("/")[2].removesuffix("s")


@cache
def _functions(module: str) -> list[str]:
    chance = random.Random(module)
    names = [f"{verb}_{_noun(module)}_{aspect}" for verb in _VERBS for aspect in _ASPECTS]
    return chance.sample(names, chance.randint(12, 24))


@cache
def _source(module: str) -> str:
    chance, noun = random.Random(module), _noun(module)
    model = noun.title().replace("_", "")
    pieces = [
        f'"""Operations on {noun.replace("_", " ")}s."""\n\nfrom collections import defaultdict\n'
        "from datetime import timedelta\n\nfrom sqlalchemy import select\n\n"
        f"from tallybook import audit, clock, events, metrics, rules\nfrom tallybook.models import Account, {model}"
    ]
    for name in _functions(module):
        (first, second), verb = chance.sample(_FIELDS, 2), name.partition("_")[0]
        body = chance.choice(_BODIES).format(
            Noun=model, noun=noun, a=first, b=second, verb=verb, n=chance.randint(2, 60)
        )
        about = name.replace("_", " ").capitalize()
        pieces.append(f'def {name}(session: Session, account: Account) -> Outcome:\n    """{about}."""\n{body}')
    return "\n\n\n".join(pieces)


SESSION_ID = "7d1e0c52-3b6a-4f08-9c41-5a2e8b90d3f7"


# What the person asks for over the day, and how the agent goes about it.


class _Task(NamedTuple):
    pause_minutes: float
    prompt: str
    modules: list[str]
    field: str
    old: str
    new: str
    failing: str
    error: str
    diagnosis: str
    conclusion: str


_TASKS = (
    _Task(
        0,
        "Invoice INV-2041 is one cent off from the payment provider's total. Find out why and fix it. "
        "Never change an invoice that has already been issued.",
        ["billing/invoices", "billing/line_items", "billing/tax_rates", "billing/discounts", "payments/charges"],
        "tax_amount",
        "    tax_amount = round(net_amount * rate, 2)",
        "    tax_amount = (net_amount * rate).quantize(CENT, rounding=ROUND_HALF_UP)",
        "tests/test_invoices.py::test_total_matches_provider",
        "AssertionError: assert Decimal('118.79') == Decimal('118.80')",
        "Tax is rounded on each line, while the provider rounds once for each rate.",
        "Tax is now rounded half up, once for each rate. Issued invoices keep their stored totals.",
    ),
    _Task(
        3,
        "Good. Credit notes and refunds have to round the same way.",
        ["billing/credit_notes", "payments/refunds", "billing/invoices", "ledger/postings"],
        "net_amount",
        "    refund = -round(original.net_amount * share, 2)",
        "    refund = -allocate(original.net_amount, shares)[position]",
        "tests/test_refunds.py::test_three_partial_refunds_add_up",
        "AssertionError: assert Decimal('99.99') == Decimal('100.00')",
        "Three thirds lose a cent, so the last refund has to take the remainder.",
        "Partial refunds now always add up to the charge: the last one takes the remainder.",
    ),
    _Task(
        48,
        "Back from a meeting. Customers in Sydney get reminders a day early. Can you look?",
        ["dunning/reminders", "dunning/schedules", "accounts/customers", "notify/emails", "dunning/late_fees"],
        "due_on",
        "    if invoice.due_on <= clock.now().date():",
        "    if invoice.due_on < clock.now().astimezone(customer.zone).date():",
        "tests/test_reminders.py::test_not_sent_on_the_due_date",
        "TypeError: can't compare offset-naive and offset-aware datetimes",
        "Imported customers have no time zone, so they need the account's.",
        "Reminders use the customer's time zone, or the account's where the customer has none.",
    ),
    _Task(
        71,
        "The provider sometimes delivers a webhook twice, and then we book the payment twice. Make it idempotent, "
        "but ask me before you add a migration.",
        ["payments/webhooks", "payments/charges", "ledger/postings", "ledger/journals", "payments/payouts"],
        "external_ref",
        "    session.add(Posting.from_event(event))",
        '    session.execute(insert(Posting).values(fields).on_conflict_do_nothing(index_elements=["external_ref"]))',
        "tests/test_webhooks.py::test_two_deliveries_at_once",
        "sqlalchemy.exc.OperationalError: deadlock detected on relation journal_entries",
        "The two deliveries lock the journal and the charge in opposite orders.",
        "A repeated webhook is now ignored. The unique index existed already, so no migration was needed.",
    ),
    _Task(
        2,
        "Does the monthly statement still balance after all this? Check the exports too.",
        ["reports/statements", "reports/exports", "ledger/journals", "billing/credit_notes"],
        "issued_on",
        "    rows = [row for row in rows if row.issued_on.month == period.month]",
        "    rows = [row for row in rows if period.start <= row.issued_on < period.end]",
        "tests/test_statements.py::test_december_excludes_last_year",
        "AssertionError: statement is off by Decimal('4210.00')",
        "The filter compared only the month, so last December was counted again.",
        "It balances now. The statement had an older fault: it counted the same month of every year.",
    ),
    _Task(
        26,
        "Last one: subscriptions that change plan in mid-month are prorated over 30 days, even in February.",
        ["plans/subscriptions", "plans/prorations", "billing/line_items", "plans/usage_records"],
        "status",
        "    share = Decimal(days_left) / 30",
        "    share = Decimal(days_left) / (period.end - period.start).days",
        "tests/test_prorations.py::test_upgrade_on_the_last_day",
        "decimal.DivisionByZero: the trial period has no days",
        "A trial that ends on the day it starts has an empty period.",
        "Proration uses the real length of the period, and an empty trial costs nothing. All tests pass.",
    ),
)


def write_session(path: Path) -> Path:
    recorder = Recorder(SESSION_ID, FOLDER)
    for task in _TASKS:
        _work_on(recorder, task)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(recorder.data())
    return path


def _work_on(recorder: Recorder, task: _Task) -> None:
    main, second, *others = task.modules
    recorder.pause(task.pause_minutes)
    recorder.prompt(task.prompt)
    recorder.reply(
        f"I'll see where `{task.field}` is used.",
        grep(task.field, task.modules),
        thinking=f"This probably starts in {main}.py, but {task.field} is shared, so I should see every use first.",
    )
    recorder.reply("These two look central.", read(main), read(second))
    for module in others:
        recorder.reply(f"{module}.py depends on the same value.", read(module))
    recorder.reply("", _todos(task, "in_progress"))
    recorder.reply("I have found the cause.", edit(main, task.old, task.new))
    recorder.reply("Now the tests.", run_tests(task.modules, task.failing, task.error))
    recorder.reply(
        task.diagnosis,
        read(second),
        thinking=f"{task.failing} fails with {task.error}. {second}.py must have the same assumption.",
    )
    recorder.reply("", edit(second, task.old, f"    # {task.diagnosis}\n{task.new}"))
    recorder.reply("", run_tests(task.modules))
    recorder.reply("", _todos(task, "completed"))
    recorder.reply(task.conclusion)


def _todos(task: _Task, status: str) -> Call:
    steps = (f"Correct {task.modules[0]}.py", f"Check {task.modules[1]}.py", "Run the tests")
    todos = [{"content": step, "status": status, "activeForm": step} for step in steps]
    return Call("TodoWrite", {"todos": todos}, "Todos have been modified successfully.")
