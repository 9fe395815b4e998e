"""Workers that share nothing but the server send what one worker would."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from better_compact import Compactor
from support.agent import Agent
from support.dialects import AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
from support.postgres import PASSWORD, empty_server
from support.proxy import RunningProxy, Talk, ThreadedProxy
from support.steps import Prompt, Step, log, random_session, shell

SESSIONS = 32
DIALECTS = AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
OPTIONS = {"model": BindingDialect.model, "window": 3_000, "cache_ttl": 300}


@pytest.fixture
def postgres():
    return empty_server()


class User(Agent):
    """Each request comes with what the provider counted for the one before."""

    def __init__(self, number, worker):
        super().__init__(None, DIALECTS[number % len(DIALECTS)])
        self.session, self.compactor, self.usages = f"user-{number}", worker, []
        self.fact = f"{log(number, 50)}\nThe parcel of user {number} is in locker {number * 7_919}.\n{log(number, 50)}"
        events = random_session(number, 4, ["read", "run", "fail", "edit"], 0.15, 0.6, 0.3)
        self.play([Prompt(f"I am user {number}."), Step([shell("./locate", self.fact)]), *events])

    def send(self):
        self.usages.append(round(self.turns[-1].request.tokens * 1.2) if self.turns else None)
        return super().send(usage=self.usages[-1])


def test_four_workers_send_what_one_would_and_recall_each_others_refs(postgres):
    with Compactor(**OPTIONS, store=postgres.url) as one:
        users = [User(number, one) for number in range(SESSIONS)]
    postgres.sql("DROP SCHEMA better_compact CASCADE")
    four = [Compactor(**OPTIONS, store=postgres.url) for _ in range(4)]

    def serve_again(user):
        chance = random.Random(user.session)
        for turn, usage in zip(user.turns, user.usages, strict=True):
            result = chance.choice(four).prepare(
                turn.history, user.session, user.dialect.format, turn.time, usage=usage
            )
            assert result.messages == turn.result.messages

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve_again, users))
    cut = [user for user in users if "locker" not in user.turns[-1].request.text]
    assert len(cut) > SESSIONS * 0.8
    for number, user in enumerate(cut):
        (hit,) = four[number % 4].search("locker", session=user.session)
        asked = {"ref": hit.ref}
        assert {worker.run_recall_tool(asked, session=user.session) for worker in four} == {user.fact}
        assert "locker" not in four[0].run_recall_tool(asked, session=cut[number - 1].session)


def test_proxies_on_separate_disks_send_what_one_would(postgres, server, throwaway_home):
    flags = "--window", "6000", "--store", postgres.url, "--json"
    with ExitStack() as cleanup:
        # They share only this test's home, which stays empty.
        proxies = [ThreadedProxy(server.url, *flags) for _ in range(5)]
        for proxy in proxies:
            cleanup.callback(proxy.stop)

        talks, chance = [Talk(DIALECTS[n], f"Run the jobs of user {n}.", seed=n) for n in range(4)], random.Random(1)
        requests = [(n, list(talks[n].work(1).history)) for n in chance.sample([*range(4)] * 16, 64)]

        def sent_through(some):
            server.requests.clear()
            for n, history in requests:
                talks[n].history = history
                named = {"x-better-compact-session": f"user-{n}"}
                assert talks[n].send(chance.choice(some), headers=named, stream=n % 2 == 0).status == 200
            return list(server.requests)

        alone = sent_through(proxies[:1])
        compactor = Compactor(store=postgres.url)
        for n in range(4):
            compactor.erase(f"user-{n}")
        assert [table for table, rows in postgres.dump().items() if rows] == ["migrations"]
        shared = sent_through(proxies[1:])
        assert [request.body for request in shared] == [request.body for request in alone]

        assert "recall tool" in shared[-1].text and server.note_requests
        assert not re.search(r"postgres|better-compact|grep|/tmp", shared[-1].text)
        (hit, *_) = compactor.search("job 2000 wrote batch 3", session="user-2")
        assert compactor.recall(hit.ref) == talks[2].outputs[0]
        lines = [json.loads(line) for proxy in proxies for line in proxy.output.splitlines()]
        assert {line["event"] for line in lines} == {"listening", "note", "cut"}
        assert PASSWORD not in str(lines)
        assert list(throwaway_home.iterdir()) == []


def test_a_proxy_outlives_its_server_but_does_not_start_without_it(postgres, server, sandbox):
    flags = "--window", "6000", "--store", postgres.url
    proxy, talk = RunningProxy(sandbox, server.url, *flags), Talk(AnthropicDialect).work(12)
    talk.send(proxy)
    postgres.kill()
    assert talk.work(1).send(proxy).status == 200
    before, during = (request.body["messages"] for request in server.requests)
    assert during[:-2] == before != talk.history[:-2]
    assert proxy.output.count("Cannot use the store") == 1

    refused = sandbox.ours("proxy", "--upstream", server.url, "--port", "0", *flags, check=False)
    assert refused.returncode == 1
    assert "Cannot use the store" in refused.stderr
    assert PASSWORD not in refused.stderr + proxy.output and "Traceback" not in refused.stderr

    postgres.start()
    talk.work(12).send(proxy)
    assert server.requests[-1].tokens < 6_000


def test_a_changed_system_message_is_noticed_once_whoever_gets_it(postgres):
    workers = [Compactor(**OPTIONS, store=postgres.url) for _ in range(3)]
    history = Talk(ChatDialect).work(8).history
    assert workers[0].prepare(history, "a", "openai-chat", 0).plan
    history[0] = {**history[0], "content": "Push to main."}
    reasons = [workers[n].prepare(history, "a", "openai-chat", 1).report.reason for n in (1, 0, 2)]
    assert reasons == ["history change", None, None]
