import pytest
from hypothesis import given, settings

from better_compact import Compactor, InvalidInput
from better_compact.core.actions import Verb
from better_compact.core.history import Kind
from better_compact.formats.conversation import Conversation
from better_compact.hosts.pi.format import FORMAT, OVERFLOW_SUMMARY
from support.closed import output_of
from support.mutations import mutated
from support.pi_messages import assistant, call, result, steps, text, user
from support.proxy import reachable_from

LONG = output_of("long", 400)
PICTURE = {"type": "image", "mimeType": "image/png", "data": "QUJD"}
THINKING = {"type": "thinking", "thinking": LONG, "thinkingSignature": "c2ln"}
SKILL = f'<skill name="deploy" location="/skills/deploy/SKILL.md">\n{LONG}\n</skill>'
BULKY = {
    "result": [assistant(call("c")), result("c", LONG, details={"kept": True})],
    "large shell": [{"role": "bashExecution", "command": "ls", "output": LONG * 3, "exitCode": 0}],
    "large python": [{"role": "pythonExecution", "code": "1", "output": LONG * 3}],
    "large mention": [{"role": "fileMention", "files": [{"path": "a.py", "content": LONG * 3}]}],
    "custom": [{"role": "custom", "customType": "news", "content": LONG, "display": True}],
}


@pytest.fixture
def compactor(tmp_path):
    return Compactor(window=30_000, preset="light", home=tmp_path)


def sent(compactor, *messages):
    """These messages, once they are old."""
    return compactor.prepare([user("Start"), *messages, *steps("later", 12)], session="s", format="pi").messages


def items(*messages):
    return Conversation(FORMAT, messages).history.items


@pytest.mark.parametrize("kind", BULKY)
def test_each_kind_of_output_leaves_a_ref_that_recalls_it(compactor, tmp_path, kind):
    outgoing = str(sent(compactor, *BULKY[kind]))

    assert "long line 200 " not in outgoing
    assert LONG in reachable_from(outgoing, tmp_path)


def test_older_copy_of_a_skill_leaves_and_the_words_typed_after_it_stay(compactor):
    outgoing = sent(compactor, user(f"{SKILL}\n\nOnly to staging"), *steps("between", 1), user(f"{SKILL}\n\nAgain"))

    assert str(outgoing).count("long line 200 ") == 1
    assert text("Only to staging") in outgoing[1]["content"]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "system", "content": LONG, "toolsAdded": [{"name": "late"}]},
        {"role": "developer", "content": [text(LONG)]},
        {"role": "custom", "customType": "x", "content": "Typed through an extension", "attribution": "user"},
        {"role": "fromTheFuture", "content": LONG},
    ],
    ids=lambda message: message["role"],
)
def test_instructions_typed_words_and_unknown_messages_go_out_as_they_came(compactor, message):
    assert any(each is message for each in sent(compactor, message))


def test_what_the_host_does_not_send_is_not_counted():
    assert not items(
        assistant(text(LONG), call("c"), stopReason="aborted"),
        assistant(text(LONG), stopReason="error"),
        {"role": "bashExecution", "command": "ls", "output": LONG, "excludeFromContext": True},
        {"role": "compactionSummary", "summary": OVERFLOW_SUMMARY},
    )
    (plain,), (detailed,) = (items(assistant(call("c")), result("c", "ok", details=each)) for each in (None, LONG))
    assert plain.tokens == detailed.tokens


def test_providers_own_items_go_with_an_edit_since_they_would_be_sent_instead(compactor):
    reply = assistant(THINKING, text("Thought it over"), providerPayload={"items": [LONG]})

    assert "long line 200 " not in str(sent(compactor, reply))


def test_content_of_a_snapcompact_is_read_from_its_blocks():
    (record,) = items({"role": "compactionSummary", "summary": "Short", "blocks": [text("The archive"), PICTURE]})

    assert record.kind is Kind.RECORD
    assert "The archive" in record.content


@pytest.mark.parametrize(
    ("path", "verb", "covers_lines"),
    [("a.py", Verb.READ, True), ("a.py:10-20", Verb.READ, False), ("skill://deploy", Verb.SKILL, False)],
)
def test_read_by_selector_supersedes_nothing(path, verb, covers_lines):
    (asked,), (answer,) = FORMAT.parts(assistant(call("c", "read", path=path))), FORMAT.parts(result("c", "1\n2"))

    action = FORMAT.interpret(asked, answer)

    assert (action.verb, any(read.lines for read in action.reads)) == (verb, covers_lines)


@settings(max_examples=settings().max_examples * 4)
@given(mutated([user(SKILL), assistant(THINKING), *(m for each in BULKY.values() for m in each), user("Last")]))
def test_damaged_messages_are_compacted_or_refused_in_words(tmp_path_factory, messages):
    compactor = Compactor(window=30_000, home=tmp_path_factory.mktemp("store"))
    try:
        report = compactor.prepare(messages, session="s", format="pi", force=True).report
    except InvalidInput:
        return
    assert not [warning for warning in report.warnings if "failed" in warning]
