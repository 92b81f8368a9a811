"""`jianmu why`: who waits for what, and the command that would release it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import typer

from jianmu_core import AgentInfo, AgentRuntime, Approval, JianmuError, Wait
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import DIM, counted, show, spending, status
from jianmu_core.cli.operate.target import AGENT_HELP, Roster, Target, on_session

_ALIKE_SHOWN = 3
_WAITS_SHOWN = 30
_ON_ANOTHER_AGENT = ("ask", "room")

Remedy = tuple[str, str]
"""What a command would do, and the command."""


@dataclass
class _Situation:
    """What the remedy for a wait depends on."""

    target: Target
    live: bool
    roster: Roster
    approvals: dict[str, Approval]
    unfit: set[str]
    """The agents that today's code cannot continue."""

    def remedies(self, wait: Wait) -> list[Remedy]:
        """The commands that would end a wait. A wait that passes by itself has none."""
        suggest, agent = self.target.suggest, self.roster.name(wait.agent_id)
        restart = ("start its run again", suggest("preempt", agent))
        kill = ("remove it", suggest("kill", agent))
        match wait.kind:
            case "approval" if wait.target in self.approvals:
                return self._decisions(self.approvals[wait.target])
            case "budget":
                return list(self._raises(wait.agent_id)) or [("go on", suggest("unpause", agent))]
            case "diverged":
                return [*self._ways_on(agent, wait), restart]
            case "held" if wait.agent_id in self.unfit or "is missing" in wait.text:
                when = "the role is as it was" + " and its owner has stopped" * self.live
                fix = (f"go on, once {when}", suggest("resume"))
                return [fix, kill] if "is missing" in wait.text else [fix, restart]
            case "held" if self.live:
                return [("try again, once that is fixed", suggest("unpause", agent)), restart]
            case "held":
                return [("try again, once that is fixed", suggest("resume"))]
            case "failed":
                return [restart]
            case "pause":
                return [("let it go on", suggest("unpause", agent))]
            case "mail" if wait.node is None:
                return [("let it read them", suggest("wake", agent))]
            case "mail":
                return [("send one", suggest("send", agent, "MESSAGE"))]
            case "forever":
                return [restart, kill]
            case "cut_off" | "decided" | "due":
                return [("go on", suggest("resume"))]
        return []

    def _ways_on(self, agent: str, wait: Wait) -> list[Remedy]:
        suggest = self.target.suggest
        words = {"recorded": "take the recorded outcome", "new": "run the new call"}
        return [
            ("try again, once the code is as it was", suggest("unpause", agent)),
            *(
                (words[way], suggest("unpause", agent, options=["--diverged", way]))
                for way in wait.choices
            ),
        ]

    def _decisions(self, approval: Approval) -> list[Remedy]:
        approve, deny = (self.target.suggest(word, approval.id) for word in ("approve", "deny"))
        if approval.reason == "needs_approval":
            return [("let it run", approve), ("refuse it", deny)]
        resolve = self.target.suggest("resolve", approval.id, "RESULT")
        return [("say that it ran", resolve), ("run it again", approve), ("give it up", deny)]

    def _raises(self, agent_id: str) -> Iterator[Remedy]:
        for holder in _lineage(self.roster, agent_id):
            options: list[object] = []
            for field, used, limit in spending(holder.usage, holder.profile.budget):
                if limit is not None and used >= limit:
                    options += ["--" + field.replace("_", "-"), round(2 * used, 6) or 1]
            if options:
                name = self.roster.name(holder.profile.id)
                yield "allow as much again", self.target.suggest("budget", name, options=options)


def _lineage(roster: Roster, agent_id: str | None) -> Iterator[AgentInfo]:
    seen = set()
    while agent_id in roster.agents and agent_id not in seen:
        seen.add(agent_id)
        yield roster.agents[agent_id]
        agent_id = roster.agents[agent_id].profile.parent_id


@on_session
async def why(
    target: Target,
    agent: Annotated[
        str | None, typer.Argument(help=f"{AGENT_HELP} Shows only it and those it waits for.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Leave no wait out.")] = False,
) -> None:
    """Say who waits at which node for what, and which command would release it."""
    client = target.client
    live, roster = await client.is_owned(), await target.roster()
    # A live session goes on with the code that its owner loaded, whatever the files now say.
    held, unchecked = ([], None) if live else _held_by_todays_code(target)
    unfit = {wait.agent_id for wait in held}
    stored = (await client.explain()).waits
    nodes = {wait.agent_id: wait.node for wait in stored}
    waits = [replace(wait, node=nodes.get(wait.agent_id)) for wait in held]
    waits += [wait for wait in stored if wait.agent_id not in unfit]
    nobody = "No agent is waiting for anything. An idle one runs when it gets mail."
    if agent is not None:
        info = roster.find(agent)
        waits = _reached_from(info.profile.id, waits)
        nobody = f"Agent {roster.name(info.profile.id)!r} is {info.status}, and waits for nothing."
    approvals = {each.id: each for each in await client.approvals()}
    situation = _Situation(target, live, roster, approvals, unfit)
    queued = [name for name, _ in await client.queued()]
    letters = len(await client.dead_letters())

    if target.as_json:
        remedied = [
            {**asdict(wait), "commands": [command for _, command in situation.remedies(wait)]}
            for wait in waits
        ]
        facts = {"queued": queued, "dead_letters": letters, "project_error": unchecked}
        resume = None if live else target.suggest("resume")
        kit.print_json(
            {"session": target.session, "live": live, "resume": resume, "waits": remedied, **facts}
        )
        return
    _show_summary(situation)
    if not waits:
        show("\n", nobody)
    _show_waits(situation, waits, everything)
    if letters:
        show(f"\n{counted(letters, 'message')} could not be handled.")
        _show_remedies([("see why", target.suggest("dead-letters"))])
    if not (live or stored or held or queued or await client.unfinished()):
        show("\nIts work is done. `jianmu resume` would apply anything that you now send it.")
    elif not live:
        waiting = f" Queued for then: {kit.one_line(', '.join(queued))}." if queued else ""
        show(f"\nNothing moves until the session continues.{waiting}")
        _show_remedies([("continue it", target.suggest("resume"))])
    if unchecked:
        show((f"\nThe agents were not checked against the project's code. {unchecked}", DIM))


def _held_by_todays_code(target: Target) -> tuple[list[Wait], str | None]:
    """The waits that resuming would bring, or else the reason why the project does not load."""
    # The runtime warns of each agent that it would hold, and those are about to be listed.
    logging.getLogger("jianmu").setLevel(logging.ERROR)
    try:
        project = kit.load_project(target.project)
        options = project.options(store=target.client.store, session_id=target.session)
        return AgentRuntime(**options).check_stored(replay=False), None
    except JianmuError as error:
        return [], str(error)


def _reached_from(agent_id: str, waits: list[Wait]) -> list[Wait]:
    """An agent's waits, then those of the agents that it waits for, and so on."""
    by_agent: dict[str | None, list[Wait]] = {}
    for wait in waits:
        by_agent.setdefault(wait.agent_id, []).append(wait)
    reached = by_agent.pop(agent_id, [])
    for wait in reached:
        if wait.kind in _ON_ANOTHER_AGENT:
            reached.extend(by_agent.pop(wait.target, []))
    return reached


def _show_summary(situation: _Situation) -> None:
    agents = situation.roster.agents.values()
    statuses = Counter(each.status for each in agents)
    parts = ", ".join(f"{number:,} {name}" for name, number in statuses.most_common())
    show(
        f"Session {situation.target.session!r} is ",
        status("live" if situation.live else "stopped"),
        f", with {counted(len(agents), 'agent')}",
        f": {parts}." if parts else ".",
    )


def _show_waits(situation: _Situation, waits: list[Wait], everything: bool) -> None:
    seen: Counter[tuple[str, str]] = Counter()
    left_out: Counter[str] = Counter()
    shown = 0
    for wait in waits:
        seen[wait.role, wait.kind] += 1
        if not everything and (seen[wait.role, wait.kind] > _ALIKE_SHOWN or shown == _WAITS_SHOWN):
            left_out[wait.kind.replace("_", " ")] += 1
            continue
        shown += 1
        show("\n", kit.one_line(situation.roster.renamed(str(wait)), 1500))
        if wait.kind == "approval" and (approval := situation.approvals.get(wait.target or "")):
            show((f"  Arguments: {kit.one_line(approval.arguments, 200)}", DIM))
        _show_remedies(situation.remedies(wait))
    if left_out:
        kinds = ", ".join(f"{number:,} {kind}" for kind, number in left_out.items())
        show(f"\nNot shown: {counted(left_out.total(), 'more wait')} ({kinds}). --all lists them.")


def _show_remedies(remedies: list[Remedy]) -> None:
    width = max((len(purpose) for purpose, _ in remedies), default=0)
    for purpose, command in remedies:
        show(f"  To {purpose + ':':{width + 1}}  ", (command, "cyan"))
