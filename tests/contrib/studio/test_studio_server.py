"""Studio's server, without a browser."""

import asyncio
import http.client
import json
import random
from urllib.parse import urlsplit

import pytest

from jianmu_core import AgentTeam, ConfigError, role
from jianmu_studio import serve
from tests.support import until
from tests.support.operating import url  # noqa: F401


@role(trigger="message")
def sink(profile, state, ctx):
    pass


@pytest.fixture
async def team(url):  # noqa: F811
    async with AgentTeam(roles={f"role-{n}": sink for n in range(80)}, store=url) as team:
        team.spawn("role-0", agent_id="one")
        await team.runtime.flush()
        yield team


@pytest.fixture
async def link(team):
    async with serve(team.runtime.store) as link:
        yield link


async def fetch(link, path, body=None, **headers):
    def exchange():
        parts = urlsplit(link)
        connection = http.client.HTTPConnection(parts.netloc, timeout=30)
        try:
            connection.request("POST" if body else "GET", parts.path + path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers
        finally:
            connection.close()

    return await asyncio.to_thread(exchange)


async def read(link, what):
    status, text, _ = await fetch(link, f"api/{what}?session=default")
    assert status == 200, text
    return json.loads(text)


KILL = json.dumps({"session": "default", "action": "kill", "id": "one"})


async def test_only_its_own_page_with_the_token_can_act(team, link):
    address = urlsplit(link)
    assert address.hostname == "127.0.0.1"
    refused = [
        await fetch(f"http://{address.netloc}/", "api/act", KILL),
        await fetch(link[:-2] + "/", "api/act", KILL),
        await fetch(link, "api/act", KILL, Host=f"rebound.example:{address.port}"),
        await fetch(link, "api/act", KILL, Origin="https://elsewhere.example"),
        await fetch(link, "api/act", KILL, Origin=f"http://127.0.0.1:{address.port + 1}"),
        await fetch(link, "api/act", KILL, Origin="null"),
    ]
    assert [status for status, _, _ in refused] == [403] * 6
    assert team.runtime.is_alive("one")
    assert (await fetch(link, "api/act", KILL, Origin=f"http://{address.netloc}"))[0] == 200
    assert not team.runtime.is_alive("one")


async def test_the_page_is_confined_and_only_its_own_files_are_served(link):
    _, _, headers = await fetch(link, "")
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert headers["Referrer-Policy"] == "no-referrer"
    assert (await fetch(link, "../server.py"))[0] == 404


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("api/act", "{", "Invalid JSON"),
        ("api/act", KILL.replace("kill", "close"), "action"),
        ("api/act", KILL.replace("one", "two"), "No agent named 'two'"),
        ("api/act", "x" * 1_000_001, "at most 1,000,000 bytes"),
        ("api/team?session=default&window=soon", None, "window"),
    ],
    ids=range(5),
)
async def test_a_bad_request_is_told_its_fault(link, path, body, cause):
    status, text, _ = await fetch(link, path, body)
    assert (status, cause in text) == (400, True)


async def test_a_port_in_use_is_named(team, link):
    with pytest.raises(ConfigError, match="cannot use port"):
        async with serve(team.runtime.store, port=urlsplit(link).port):
            pass


async def test_a_session_that_a_snapshot_replaced_is_read_afresh(team, link):
    async def says(*texts):
        entries = (await read(link, "conversation"))["entries"]
        return tuple(each["content"] for each in entries if "content" in each) == texts

    snapshot = await team.save_snapshot()
    await team.send("undone", to_agent_id="one")
    await until(lambda: says("undone"))
    assert [each["sent"] for each in (await read(link, "team"))["links"]] == [1]
    await team.restore_snapshot(snapshot)
    for text in "abc":
        await team.send(text, to_agent_id="one")
    await until(lambda: says("a", "b", "c"))
    for _ in range(2):
        assert [each["sent"] for each in (await read(link, "team"))["links"]] == [3]


@pytest.mark.parametrize(("seed", "roles"), [(1, 1), (2, 3), (3, 20), (4, 80)])
async def test_any_team_is_drawn_in_few_boxes_that_hold_each_agent_once(team, link, seed, roles):
    chance, ids = random.Random(seed), ["one"]
    for _ in range(chance.randrange(150, 300)):
        parent = chance.choice([None, ids[-1], chance.choice(ids)])
        ids.append(team.spawn(f"role-{chance.randrange(roles)}", parent_id=parent))
    sends = (team.send(0, to_agent_id=chance.choice(ids), sender_id=each) for each in ids)
    await asyncio.gather(*sends)

    async def when_read():
        seen = await read(link, "team")
        return seen["messages"] == len(ids) and seen

    seen = await until(when_read)
    boxes, links = seen["boxes"], seen["links"]
    assert len(boxes) <= 60 and len(links) <= 120
    assert sorted(member for box in boxes for member in box["members"]) == sorted(ids)
    assert {e[end] for e in links for end in ("source", "target")} <= {box["id"] for box in boxes}
    drawn = sum(e["sent"] + e["returned"] for e in links) + sum(b["inner_mail"] for b in boxes)
    assert drawn == len(ids) or len(links) == 120


async def test_agents_whose_ids_start_alike_get_different_names(team, link):
    for start in ("60c8aaaa", "60c8bbbb", "7fe1cccc"):
        team.spawn("role-1", agent_id=f"{start}-0000-4000-8000-000000000000")
    await team.runtime.flush()
    names = [each["name"] for each in (await read(link, "team"))["agents"]]
    assert names == ["one", "role-1-60c8aaaa", "role-1-60c8bbbb", "role-1-7fe1"]
