"""A made-up Claude Code session: a day's work on an invoicing service, with its pauses. Always the same."""

from pathlib import Path
from typing import NamedTuple

from better_compact.demo.project import FOLDER, SESSION_ID, edit, grep, read, run_tests
from better_compact.demo.recorder import Call, Recorder
from better_compact.files.source import encode as encode
from better_compact.formats import Message as Message
from better_compact.hosts.claude_code.format import FORMAT as FORMAT
from better_compact.hosts.claude_code.own_lines import uuid_from as uuid_from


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
