"""The commands that see and steer a session from another process, all through `connect`."""

from typing import Any

from jianmu_core.cli.operate import agents, decisions, log, sessions, steering, why

COMMANDS: dict[str, Any] = {
    "why": why.why,
    "ps": agents.ps,
    "tree": agents.tree,
    "log": log.log,
    "approvals": decisions.approvals,
    "approve": decisions.approve,
    "deny": decisions.deny,
    "resolve": decisions.resolve,
    "dead-letters": decisions.dead_letters,
    "redeliver": decisions.redeliver,
    "send": steering.send,
    "pause": steering.pause,
    "unpause": steering.unpause,
    "wake": steering.wake,
    "preempt": steering.preempt,
    "kill": steering.kill,
    "budget": steering.budget,
    "sessions": sessions.sessions,
}
