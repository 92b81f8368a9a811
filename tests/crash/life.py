"""What one process does, the same each time: open the session, and see the job through."""

import asyncio
import contextlib
import json
import re
from collections import defaultdict

from jianmu_core import AgentTeam, WaitTimeoutError, connect
from tests.crash.team import ROLES, Model

PATIENCE = 60


def _note_if_finished(event, ledger):
    """Events are committed, so a call that one reports must never be made again."""
    field = {"tool_finished": "result", "model_completed": "content"}.get(event.event_type)
    if field and isinstance(key := event.payload.get(field), str) and key:
        ledger.note("finished", key)


async def _operate(runtime, ledger):
    """Decide each waiting call as a person would, by looking at what really happened."""
    while True:
        for approval in await runtime.approvals():
            arguments = approval.arguments
            key = arguments[0] if isinstance(arguments, list) else arguments["key"]
            if approval.reason == "needs_approval":
                await runtime.approve(approval.id)
            elif ledger.has_paid(key):
                ledger.note("resolved", key)
                await runtime.resolve(approval.id, key)
            else:
                ledger.note("retried", key)
                await runtime.approve(approval.id)
        await asyncio.sleep(0.005)


async def _work(team):
    for agent_id in ("auditor-0", "auditor-1"):
        team.spawn("auditor", agent_id=agent_id, groups=["audit"])
    team.spawn("cashier", agent_id="cashier")
    await team.send("a forged cheque", to_agent_id="cashier", dedupe_key="forged")
    result, receipt = await asyncio.gather(
        team.run("director", agent_id="director"),
        team.ask("a good cheque", to_agent_id="cashier", dedupe_key="good"),
    )
    await team.wait_idle()
    usage = [result.usage.total_tokens, result.usage.tool_calls]
    return {"output": result.output, "usage": usage, "receipt": receipt.content}


async def _outcome(team):
    """All that is left in the session. Random ids become roles, and racing mail is sorted."""
    runtime = team.runtime
    profiles = runtime.list_agents()
    found = {"dead letters": [letter.content for letter in await runtime.dead_letters()]}
    found["mail of user"] = inbox = []
    with contextlib.suppress(WaitTimeoutError):
        while True:
            inbox.append((await team.receive(timeout=0)).content)
    made_up = {each.id: each.role for each in profiles if not each.id.startswith(each.role)}

    def plain(value):
        text = re.sub(r'"seq": \d+', '"seq": 0', json.dumps(value, sort_keys=True))
        for agent_id, role in made_up.items():
            text = text.replace(agent_id, role)
        return text

    by_agent = defaultdict(list)
    for profile in profiles:
        name = made_up.get(profile.id, profile.id)
        host = runtime.get_host(profile.id)
        state = host.state.to_dict()
        history = state.pop("messages", [])
        del state["session_id"]
        # One sender's mail keeps its order, which a stable sort by sender leaves to be compared.
        mail = sorted((each for each in history if each.seq), key=_stream)
        by_agent[f"mail of {name}"].append(plain([each.content for each in mail]))
        own = [each.content for each in history if not each.seq and each.content]
        by_agent[f"state of {name}"].append(plain([host.status, state, own]))
    return found | {key: sorted(values) for key, values in by_agent.items()}


def _stream(message):
    """Porters and scouts have random ids, and send one message for each parcel or round."""
    named = message.sender_id.startswith(("director", "foreman", "bidder", "cashier", "user"))
    return (named, message.sender_id if named else message.content)


async def live(store, session_id, ledger, on_done, patience=PATIENCE, **options):
    """Return the job's outcome. *on_done* is called when only reading it is left."""
    ledger.note("opening")
    async with connect(store, session_id) as client:
        # The last process may have died between a commit and its events.
        for event in await client.events(limit=20):
            _note_if_finished(event, ledger)

    def watch(event):
        _note_if_finished(event, ledger)
        if event.event_type == "message_received":
            ledger.note("received", f"message {event.payload['seq']} by {event.agent_id}")

    team = AgentTeam(
        ROLES,
        store=store,
        session_id=session_id,
        deps=ledger,
        default_model_client=Model(ledger),
        restart_backoff=0.002,
        **options,
    )
    team.runtime.subscribe_events(watch)
    async with team:
        try:
            async with asyncio.timeout(patience), asyncio.TaskGroup() as tasks:
                operator = tasks.create_task(_operate(team.runtime, ledger))
                result = await _work(team)
                operator.cancel()
        except TimeoutError:
            raise TimeoutError(f"The job hangs.\n{await team.runtime.explain()}") from None
        on_done()
        return result | await _outcome(team)
