"""The made-up project: its source files, and what its tools print."""

import random
from functools import cache

from better_compact.demo.recorder import Call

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
