"""Small parts from which kernel tests build teams."""

from py_trees.composites import Sequence

from jianmu_core import AsyncNode, Node, OwnershipLostError, Status, role


class Do(Node):
    """Calls `action(state, ctx)`. A result that is not a Status is SUCCESS."""

    def __init__(self, action, name=None):
        super().__init__(name)
        self.action = action

    def update(self):
        result = self.action(self.state_manager, self.ctx)
        return result if isinstance(result, Status) else Status.SUCCESS


class DoAsync(AsyncNode):
    def __init__(self, action, name=None):
        super().__init__(name)
        self.action = action

    async def update_async(self):
        result = await self.action(self.state_manager, self.ctx)
        return result if isinstance(result, Status) else Status.SUCCESS


class TreeRole:
    def __init__(self, name, build, **attributes):
        self.name, self.build = name, build
        vars(self).update(attributes)

    def build_tree(self, profile):
        return self.build()


def steps(*children, memory=True):
    return Sequence("steps", memory=memory, children=list(children))


def note(key="seen"):
    """A node that appends the content of the message in hand to a list in state."""
    return Do(lambda state, ctx: state.append(key, ctx.message.content), f"note {key}")


def mark(label):
    """A node that appends *label* to `state["path"]`."""
    return Do(lambda state, ctx: state.append("path", label), f"mark {label}")


@role(trigger="message")
def sink(profile, state, ctx):
    state.append("seen", ctx.message.content)


@role(trigger="message")
def echo(profile, state, ctx):
    ctx.reply(ctx.message.content)


def value(team, agent_id, key="seen"):
    return team.runtime.get_host(agent_id).state.get(key, [])


def events_of(team, *event_types):
    return [event for event in team.runtime.event_bus.get_all() if event.event_type in event_types]


async def dead(team):
    return [letter.message.content for letter in await team.runtime.dead_letters()]


class Interposed:
    """A store whose commits go through `commit(batch, apply)`, so that a test can disturb them."""

    def __init__(self, store):
        self.store = store
        self.commits = 0
        self.owners = []

    def __getattr__(self, name):
        return getattr(self.store, name)

    def own(self, session_id):
        self.owners.append(_InterposedSession(self, self.store.own(session_id)))
        return self.owners[-1]

    async def commit(self, batch, apply):
        await apply(batch)

    def crash(self):
        """End the current owner as the death of its process would: nothing more is committed."""
        self.owners[-1].crash()


class _InterposedSession:
    def __init__(self, outer, owned):
        self.outer, self.owned, self.crashed = outer, owned, False
        self.get, self.scan, self.release = owned.get, owned.scan, owned.release

    def watch(self, on_command, on_lost):
        self.on_lost = on_lost
        self.owned.watch(on_command, on_lost)

    def crash(self):
        self.crashed = True
        self.on_lost(OwnershipLostError("crashed"))

    def commit(self, changes):
        self.outer.commits += 1
        return self.outer.commit(changes.drain(), self.apply)

    async def apply(self, batch):
        if self.crashed:
            raise OwnershipLostError("crashed")
        if (outcome := self.owned.commit(batch)) is not None:
            await outcome
