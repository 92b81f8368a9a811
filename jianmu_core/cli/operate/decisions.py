"""The two queues that wait for a person: approvals and dead letters."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import DIM, ago, block, counted, show
from jianmu_core.cli.operate.steering import DataOption, content_of
from jianmu_core.cli.operate.target import Target, on_session

ApprovalArgument = Annotated[
    str, typer.Argument(metavar="ID", help="An id from `jianmu approvals`.")
]


@on_session
async def approvals(target: Target) -> None:
    """List the calls that wait for a decision, with their arguments."""
    waiting = await target.client.approvals()
    if target.as_json:
        kit.print_json([asdict(each) for each in waiting])
    elif waiting:
        roster = await target.roster()
        for each in waiting:
            what = f"asks to call {each.name}"
            if each.reason == "outcome_unknown":
                what = f"was cut off in {each.name}, which may have run"
            since = (f"  {ago(each.created_at)}", DIM)
            show((each.id, "yellow"), f"  {roster.name(each.agent_id)} {what}", since)
            block(each.arguments)
        example = target.suggest("approve", waiting[0].id if len(waiting) == 1 else "ID")
        show("\nTo decide: ", (example, "cyan"), " (or deny, or resolve)")
    else:
        show("No call waits for a decision.")
    await target.note_if_stopped()


@on_session
async def approve(target: Target, approval_id: ApprovalArgument) -> None:
    """Let a waiting call run. One that a crash cut off runs again."""
    approving = target.client.approve(approval_id)
    await target.steer("approve", approving, f"Approved {approval_id}.", id=approval_id)


@on_session
async def deny(
    target: Target,
    approval_id: ApprovalArgument,
    reason: Annotated[str, typer.Argument(help="What the agent is told.")] = "",
) -> None:
    """Refuse a waiting call. The agent gets an error with your reason."""
    denying = target.client.deny(approval_id, reason)
    await target.steer("deny", denying, f"Denied {approval_id}.", id=approval_id)


@on_session
async def resolve(
    target: Target,
    approval_id: ApprovalArgument,
    result: Annotated[
        str | None, typer.Argument(help="What the call returns. - reads stdin.")
    ] = None,
    data: DataOption = False,
) -> None:
    """Give a waiting call its result yourself, so that it does not run."""
    resolving = target.client.resolve(
        approval_id, None if result is None else content_of(result, data)
    )
    await target.steer("resolve", resolving, f"Resolved {approval_id}.", id=approval_id)


@on_session
async def dead_letters(
    target: Target,
    full: Annotated[bool, typer.Option("--full", help="Do not cut text to one line.")] = False,
) -> None:
    """List the mail that could not be handled, and why."""
    letters = await target.client.dead_letters()
    if target.as_json:
        kit.print_json([asdict(each) for each in letters])
    elif letters:
        roster = await target.roster()
        for each in letters:
            route = f"  {roster.name(each.message.sender_id or '')} → {roster.name(each.agent_id)}"
            show((each.id, "red"), route, (f"  {ago(each.created_at)}", DIM))
            block(each.content if full else kit.one_line(each.content))
            show((f"    Because {kit.one_line(roster.renamed(each.reason), 1000)}", DIM))
        example = target.suggest("redeliver", letters[0].id if len(letters) == 1 else "ID")
        show(f"\n{counted(len(letters), 'dead letter')}. To try again: ", (example, "cyan"))
    else:
        show("There are no dead letters.")
    await target.note_if_stopped()


@on_session
async def redeliver(
    target: Target,
    letter_id: Annotated[
        str, typer.Argument(metavar="ID", help="An id from `jianmu dead-letters`.")
    ],
    to: Annotated[str | None, typer.Option(help="Another agent to give it to.")] = None,
) -> None:
    """Put a dead letter back into a mailbox."""
    agent_id = None if to is None else (await target.roster()).find(to).profile.id
    redelivering = target.client.redeliver(letter_id, agent_id)
    await target.steer("redeliver", redelivering, f"Redelivered {letter_id}.", id=letter_id)
