"""The id in the header is the id that recall and erase take."""

from better_compact import Compactor
from support.dialects import AnthropicDialect
from support.proxy import Talk, ask

IDS = [
    "ann@example.com",
    "ann_example.com",
    "安",
    "default",
    "proxy",
    "team",
    "team~0123456789ab",
    "x" * 200,
    "x" * 201,
]


def send(proxy, talk, id=None):
    headers = {"x-api-key": "dummy", "anthropic-version": "2023-06-01", "content-type": "application/json"}
    named = {} if id is None else {"x-better-compact-session": id}
    return ask(proxy, "POST", "/v1/messages", talk.body(max_tokens=99), headers | named)


def test_each_id_reaches_and_erases_its_own_conversation_alone(start, sandbox):
    proxy, compactor = start(), Compactor(home=sandbox.state)
    for seed, id in enumerate([None, *map(str.encode, IDS)]):
        assert send(proxy, Talk(AnthropicDialect, seed=seed).work(14), id)[0].status == 200

    for seed, id in enumerate(IDS, 1):
        hits = compactor.search("", tool="Bash", session=id, limit=99)
        assert {int(hit.subject.split()[-1]) // 1_000 for hit in hits} == {seed}
        compactor.erase(id)
    assert len(list(sandbox.state.glob("transcripts/*"))) == 1

    response, body = send(proxy, Talk(AnthropicDialect), "José".encode("latin-1"))
    assert response.status == 400 and b"not UTF-8" in body
