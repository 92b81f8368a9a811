"""The examples that need a model, through the real SDKs and a scripted server."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx2
import pytest

from tests.support import ROOT, jianmu, until
from tests.support.model_server import ModelServer, call

EXAMPLES = ROOT / "contrib/examples"


def run_example(name, task, script, tmp_path, provider):
    with ModelServer(script) as server:
        store = f"sqlite:///{tmp_path}/team.db"
        env = {**server.env, "MODEL": f"{provider}:scripted"}
        done = jianmu("run", EXAMPLES / name, task, "--store", store, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout, server.requests


def said(request):
    """The body of the newest mail, if the request has any after its first."""
    mail = [text for role, text in request.turns if role == "user"][1:]
    return mail[-1].split("\n")[1] if mail else None


def bakery(request):
    if "trend" in request.tools:
        if not request.results:
            return call("trend", values=json.loads(request.last.split("\n")[1]))
        return f"It grows by {json.loads(request.last)['change_per_period']} a month."
    if report := said(request):
        return report
    if "find_sales" not in request.tools:
        return "" if request.results else call("create_agent", role="scout", guidance="Rye?")
    if not request.results:
        return call("find_sales", product="rye bread", shop="harbour")
    if "('rye', 'harbour')" in request.last:
        return call("find_sales", product="rye", shop="harbour")
    if "2026-01" in request.last:
        figures = json.dumps(list(json.loads(request.last).values()))
        return call("create_agent", role="analyst", guidance=figures)
    return ""


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_the_swarm_passes_the_analysts_finding_up_to_the_leader(tmp_path, provider):
    output, requests = run_example("swarm", "Is rye growing?", bakery, tmp_path, provider)
    assert output == "It grows by 16.8 a month.\n"
    assert "- scout: Finds sales figures" in requests[0].system


def handbook(request):
    if findings := said(request):
        return " ".join(rule["text"] for rule in json.loads(findings))
    if not request.results:
        return [
            call("subscribe_topic", topic="findings"),
            call("create_agent", role="scout"),
            call("create_agent", role="validator"),
        ]
    if len(request.results) == 3:
        scout = json.loads(request.results[1])["agent_id"]
        return call("send_direct_message", to_agent_id=scout, content="remote")
    return ""


def test_the_mixed_team_answers_only_from_rules_in_force(tmp_path):
    output, requests = run_example("mixed_team", "Remote work?", handbook, tmp_path, "openai")
    assert output == "Remote work is allowed on 3 days a week.\n"
    assert 'topic="findings"' in requests[-1].last


@contextlib.asynccontextmanager
async def support_service(server, tmp_path):
    """Gives a client for each key. Leaving the block kills the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, **server.env, "MODEL": "openai:scripted", "PORT": str(port)}
    env["JIANMU_STORE"] = f"sqlite:///{tmp_path}/support.db"
    command = [sys.executable, EXAMPLES / "support_service/service.py"]

    def listening():
        with socket.socket() as attempt:
            return attempt.connect_ex(("127.0.0.1", port)) == 0

    with (
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        clients = {}
        for _ in range(4):
            tenant, kind, key = process.stdout.readline().split()
            client = httpx2.Client(
                base_url=f"http://127.0.0.1:{port}/conversations",
                headers={"Authorization": f"Bearer {key}"},
                timeout=60,
                trust_env=False,
            )
            clients[f"{tenant} {kind}"] = stack.enter_context(client)
        await until(listening)
        yield clients


def chat(client, message_id, text):
    lines = client.post("/c1/messages", json={"id": message_id, "text": text}).text.splitlines()
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    data = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    return list(zip(names, data, strict=True))


def support_agent(request):
    if request.turns[-1][0] == "tool":
        return f"I found: {request.last}"
    if "Refund" in request.last:
        return call("refund", order_id="A1", cents=400)
    return call("look_up_order", order_id="A1")


async def test_the_support_service_streams_keeps_tenants_apart_and_refunds_after_a_kill(tmp_path):
    with ModelServer(support_agent) as server:
        async with support_service(server, tmp_path) as clients:
            *pieces, (kind, reply) = chat(clients["teas site"], "m1", "Where is A1?")
            assert kind == "reply" and "teapot" in reply
            assert len(pieces) > 1 and "".join(text for _, text in pieces) == reply

            assert (
                "The bike shop has no order A1" in chat(clients["bikes site"], "m1", "A1?")[-1][1]
            )
            assert "teapot" not in str(server.requests[-1].turns)

            ((kind, (approval,)),) = chat(clients["teas site"], "m2", "Refund the lid.")
            assert (kind, approval["arguments"]) == ("waiting", {"order_id": "A1", "cents": 400})

        async with support_service(server, tmp_path) as clients:
            site, staff = clients["teas site"], clients["teas staff"]
            assert staff.get("/c1/approvals").json() == [approval]
            assert staff.get("/never/approvals").json() == []
            assert chat(site, "m2", "Refund the lid.") == [("waiting", [approval])]

            path, yes = f"/c1/approvals/{approval['id']}", {"approve": True}
            assert site.post(path, json=yes).status_code == 403
            assert clients["bikes staff"].post(path, json=yes).status_code == 404
            assert staff.post(path, json=yes).status_code == 204
            assert staff.post(path, json=yes).status_code == 404

            assert '"cents": 400' in chat(site, "m2", "Refund the lid.")[-1][1]
            assert '"refunded_cents": 400' in chat(site, "m3", "And now?")[-1][1]
