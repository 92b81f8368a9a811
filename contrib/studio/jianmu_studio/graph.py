"""A team as a drawing of bounded size: boxes for agents or pools of them, and links for mail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jianmu_core import USER, AgentInfo
from jianmu_studio.log_index import Address

LARGEST_UNPOOLED = 6
MOST_BOXES = 60
MOST_CHANNELS = 10
MOST_LINKS = 120


@dataclass
class Box:
    """An agent, a pool of agents, a group, a topic or the user."""

    id: str
    kind: str
    label: str
    members: list[str] = field(default_factory=list)
    inner_mail: int = 0
    """Messages between the members of a pool."""


@dataclass
class Link:
    """What joins two boxes: parenthood, membership, mail, or several of them."""

    source: str
    target: str
    family: bool = False
    sent: int = 0
    returned: int = 0


def parents_of(agents: Iterable[AgentInfo]) -> dict[str, str | None]:
    """Each agent's living parent. One that took over a dead parent's id is younger, so is none."""
    parents: dict[str, str | None] = {}
    for agent in agents:
        profile = agent.profile
        parents[profile.id] = profile.parent_id if profile.parent_id in parents else None
    return parents


class Graph:
    """Pools siblings of one role, and pools more coarsely if there would be too many boxes."""

    def __init__(self, agents: list[AgentInfo], channels: list[Address]) -> None:
        self._agents = agents
        self._parents = parents_of(agents)
        self._roles = {agent.profile.id: agent.profile.role for agent in agents}
        boxes = self._by_family()
        if len(boxes) > MOST_BOXES:
            boxes = self._by_role()
        if len(boxes) > MOST_BOXES:
            boxes = [Box("pool", "pool", "agents", list(self._roles))]
        self.box_of = {member: box for box in boxes for member in box.members}
        self._ends = {("agent", member): box for member, box in self.box_of.items()}
        self._ends["agent", USER] = Box("user", "user", "You")
        for kind, name in channels:
            self._ends[kind, name] = Box(f"{kind}:{name}", kind, name)
        self._links: dict[tuple[str, str], Link] = {}
        self._link_family()
        self._boxes = boxes

    def count(self, mail: Mapping[tuple[str, Address], int]) -> None:
        """Add messages, by sender and recipient. Those of agents that are gone are left out."""
        for (sender, recipient), count in mail.items():
            source, target = self._ends.get(("agent", sender)), self._ends.get(recipient)
            if source is None or target is None:
                continue
            if source is target:
                source.inner_mail += count
            elif (link := self._link(source, target)).source == source.id:
                link.sent += count
            else:
                link.returned += count

    def drawing(self) -> tuple[list[Box], list[Link]]:
        """What to draw."""
        # After the mail, so that a member who sends to its group is drawn before that group.
        self._link_members()
        links = self._worth_drawing(list(self._links.values()))
        linked = {end for link in links for end in (link.source, link.target)}
        others = [box for box in self._ends.values() if not box.members and box.id in linked]
        return [*others, *self._boxes], links

    @staticmethod
    def _worth_drawing(links: list[Link]) -> list[Link]:
        # Parenthood alone is drawn only to place a box that nothing else leads to.
        reached = {link.target for link in links if not link.family}
        links = [e for e in links if not (e.family and e.target in reached) or e.sent or e.returned]
        ranked = sorted(links, key=lambda link: (not link.family, -link.sent - link.returned))
        kept = {id(link) for link in ranked[:MOST_LINKS]}
        return [link for link in links if id(link) in kept]

    def _by_family(self) -> list[Box]:
        children: dict[str | None, list[str]] = defaultdict(list)
        for agent_id, parent_id in self._parents.items():
            children[parent_id].append(agent_id)
        boxes = self._pooled(children[None], "")
        for box in boxes:
            if len(boxes) > MOST_BOXES:
                break
            boxes.extend(self._pooled([c for each in box.members for c in children[each]], box.id))
        return boxes

    def _by_role(self) -> list[Box]:
        return self._pooled(list(self._roles), "", largest=1)

    def _pooled(self, ids: list[str], within: str, largest: int = LARGEST_UNPOOLED) -> list[Box]:
        by_role: dict[str, list[str]] = defaultdict(list)
        for agent_id in ids:
            by_role[self._roles[agent_id]].append(agent_id)
        boxes = []
        for role, members in by_role.items():
            if len(members) > largest:
                boxes.append(Box(f"pool:{within!r}:{role}", "pool", role, members))
            else:
                boxes += [Box(f"agent:{each}", "agent", role, [each]) for each in members]
        return boxes

    def _link(self, source: Box, target: Box) -> Link:
        """The one link between two boxes, which points the way in which it was first needed."""
        found = self._links.get((source.id, target.id)) or self._links.get((target.id, source.id))
        return found or self._links.setdefault((source.id, target.id), Link(source.id, target.id))

    def _link_family(self) -> None:
        for agent_id, parent_id in self._parents.items():
            if parent_id is not None and self.box_of[parent_id] is not self.box_of[agent_id]:
                self._link(self.box_of[parent_id], self.box_of[agent_id]).family = True

    def _link_members(self) -> None:
        for agent in self._agents:
            for address in channels_of(agent):
                if (channel := self._ends.get(address)) is not None:
                    self._link(channel, self.box_of[agent.profile.id])


def channels_of(agent: AgentInfo) -> list[Address]:
    """The groups and topics from which an agent gets mail."""
    groups = [("group", name) for name in agent.groups]
    return groups + [("topic", name) for name in agent.topics]
