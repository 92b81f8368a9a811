"""A check that runs under the kernel's tests: the store holds what the agents in memory do.

Whenever a session's journal is clean, each loaded agent is compared with its stored records. So a
change to an agent that nothing marked for saving fails whichever test made it.
"""

import json

import pytest

from jianmu_core.api.session import Session
from jianmu_core.contracts.codec import dumps, key_part, loads, to_json
from jianmu_core.runtime.engine import saving
from jianmu_core.storage import layout
from jianmu_core.storage.profiles import profile_to_json
from jianmu_core.tree.replay.node_records import NodeRecords
from jianmu_core.tree.state.values import StateValues

MOST_COMPARISONS = 400
"""For each session, since some tests have thousands of agents or commits."""

# A restart works these out afresh, so they may change with no commit.
NOT_KEPT_UP = ("waits", "timer", "auto_mode")


def in_memory(agent):
    mail = sorted(message.seq for message in (*agent.in_hand(), *agent.mailbox.queue))
    state = {
        key: to_json(agent.state.committed.read(key, None)) for key in agent.state.committed.values
    }
    profile = profile_to_json(agent.profile, agent.number, agent.groups, agent.topics)
    return profile, saving.record_of(agent), state, mail, settled_calls(agent.runner.records)


def in_store(agent, journal):
    name = key_part(agent.id)
    profile, record = (
        loads(journal.get(each + name) or b"{}") for each in (layout.PROFILES, layout.AGENTS)
    )
    rows = saving.split_rows(agent.id, journal.scan(layout.data_prefix(agent.id)))
    seeded = {
        key: agent.state.committed.values[key] for key in ("agent_id", "role", "task", "session_id")
    }
    values = StateValues(seeded)
    values.load(rows["state"])
    state = {key: to_json(value) for key, value in values.values.items()}
    mail = [loads(raw)["seq"] for _, raw in rows["mail"]]
    return profile, record, state, mail, settled_calls(NodeRecords.load(rows["call"], None))


def settled_calls(records):
    progress = [
        (record.progress or None) and to_json(record.progress.value) for record in records.values()
    ]
    calls = {str(call.key): call.state for call in records.calls() if call.state != "new"}
    return calls, sorted(map(json.dumps, filter(None, progress)))


def differences(agent, journal):
    memory, stored = (
        loads(dumps(list(side))) for side in (in_memory(agent), in_store(agent, journal))
    )
    for record in (memory[1], stored[1]):
        for name in NOT_KEPT_UP:
            record.pop(name, None)
        for detail in record.get("position", {}).get("details", {}).values():
            # It is converted from the monotonic clock, with a little noise each time.
            detail["until"] = "until" in detail
    names = ("profile", "record", "state", "mail", "calls")
    for name, has, kept in zip(names, memory, stored, strict=True):
        if has != kept:
            if isinstance(has, dict):
                keys = [key for key in has | kept if has.get(key) != kept.get(key)]
                has, kept = ({key: side.get(key) for key in keys} for side in (has, kept))
            if has != kept:
                yield f"The {name} of {agent} is {has} in memory, but {kept} in the store."


@pytest.fixture(autouse=True)
def agents_are_saved(monkeypatch):
    found = []
    wire = Session._wire_outside

    def wire_and_watch(session):
        wire(session)
        journal, observer, left = session.journal, session._observer, MOST_COMPARISONS
        slice_ended = observer.slice_ended

        def compare():
            nonlocal left
            # The memory store encodes nothing until it is read, so its agents stay marked.
            if journal.is_clean and not journal.marked:
                for agent in list(session.directory.loaded.values())[:left]:
                    left -= 1
                    found.extend(differences(agent, journal))
            slice_ended()

        observer.slice_ended = compare

    monkeypatch.setattr(Session, "_wire_outside", wire_and_watch)
    yield
    assert not found, "\n".join(found[:3])
