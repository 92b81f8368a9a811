"""The two members that need no model. The handbook in rules.json is made up."""

import json
from pathlib import Path

from py_trees.composites import Selector, Sequence

from jianmu.swarm import AsyncNode, Node, SendMessage, Status, WaitMessage, role


def search(keyword):
    rules = json.loads(Path(__file__).with_name("rules.json").read_bytes())
    return [rule for rule in rules if keyword.strip().lower() in rule["text"].lower()]


class Search(AsyncNode):
    async def update_async(self):
        request = self.ctx.message
        found = await self.ctx.effect(search, str(request.content), retry_safe=True)
        self.state_manager.update({"found": found, "asker": request.sender_id})
        return Status.SUCCESS


class FindValidator(Node):
    def update(self):
        for agent in self.ctx.runtime.list_agents():
            if agent.role == "validator" and agent.parent_id == self.state_manager.get("asker"):
                self.state_manager.update({"validator": agent.id})
                return Status.SUCCESS
        return Status.FAILURE


class ScoutRole:
    name = "scout"
    trigger = "message"

    def build_tree(self, profile):
        hand_on = Sequence(
            "HandOn",
            memory=True,
            children=[FindValidator(), SendMessage(to_agent_key="validator", content_key="found")],
        )
        complain = SendMessage(to_agent_key="asker", content="Create a validator, and ask again.")
        report = Selector("Report", memory=True, children=[hand_on, complain])
        return Sequence("Scout", memory=True, children=[WaitMessage(), Search(), report])


@role(name="validator", trigger="message")
def validator(profile, state, ctx):
    found = ctx.message.content
    if not isinstance(found, list):
        ctx.reply("I check only what the scout finds. Send it a keyword.")
        return None
    in_force = [rule for rule in found if "replaced_by" not in rule]
    ctx.send(in_force, topic="findings")
    return {"dropped": len(found) - len(in_force)}
