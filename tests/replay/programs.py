"""Seeded programs of the kind that users write, and the checks of what one did.

A program is a tree of tuples, which `Interpreter` runs as ordinary asyncio code. Whatever it finds
out, such as who won a race, it acts on through an effect, and also puts into its output.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import random

from jianmu_core import role

LEAVES = ("effect", "effect", "sync", "declined", "draw", "set", "ask", "map", "take", "sleep")
LEAVES += ("send", "flaky", "stumble")
FORKS = ("sequence", "gather", "group", "as_completed", "race", "patient", "tardy", "drain")
WRAPPERS = ("timeout", "ctx_timeout", "wait_for", "nested", "finally")
MAIL = ["first", "second"]


def generate(seed, depth=3, banned=()):
    """A program: its kind, its label, a duration in ticks, and its parts."""
    rng, labels = random.Random(seed), itertools.count()

    def grow(depth, banned):
        kinds = LEAVES if depth == 0 or rng.random() < 0.15 else (*FORKS, *WRAPPERS)
        kind = rng.choice([each for each in kinds if each not in banned])
        label, ticks = f"{kind}{next(labels)}", rng.choice([0, 1, 2, 3, 5, 8])
        width = 0 if kind in LEAVES else 1 if kind in WRAPPERS else rng.choice([2, 2, 3])
        banned = (*banned, "take") if kind == "nested" else banned
        return (
            kind,
            label,
            ticks,
            [grow(depth - rng.choice([1, 1, 2]) if depth > 1 else 0, banned) for _ in range(width)],
        )

    return "sequence", "all", 0, [grow(depth - 1, banned), grow(rng.randrange(depth), banned)]


def kinds_in(program):
    return {program[0]}.union(*map(kinds_in, program[3]))


class World:
    """What is outside the team. With a path, it outlives the process."""

    def __init__(self, path=None):
        self._path, self._lines = path, []

    def note(self, *entry):
        line = json.dumps(entry)
        self._lines.append(line)
        if self._path is not None:
            with self._path.open("a") as file:
                file.write(line + "\n")

    def entries(self, kind):
        lines = self._lines
        if self._path is not None:
            lines = self._path.read_text().splitlines() if self._path.exists() else []
        return [entry[1:] for entry in map(json.loads, lines) if entry[0] == kind]

    def fail_once(self, label):
        if [label] not in self.entries("failed"):
            self.note("failed", label)
            raise ConnectionError(f"{label} failed once")


class DeclinedError(Exception):
    def __init__(self, label, code):
        super().__init__(f"{label} was declined")
        self.code = code


class Interpreter:
    """Runs a program in one attempt of a node. A tick lasts *tick* seconds."""

    def __init__(self, ctx, world, tick, needs_approval):
        self.ctx, self.world, self.tick, self.needs_approval = ctx, world, tick, needs_approval
        self.acted_on = {}

    async def run(self, program):
        kind, label, ticks, parts = program
        finding = await getattr(self, f"do_{kind}")(label, ticks * self.tick, parts)
        if finding is not None:
            await self.act(label, finding)
        return label

    async def act(self, label, finding, seconds=0.0, function=None):
        options = {"needs_approval": self.needs_approval}
        try:
            await self.ctx.effect(function or self.happen, label, finding, seconds, **options)
        except TimeoutError:
            # An error cancelled it in an earlier attempt, and it is not safe to try again.
            return
        self.acted_on[label] = finding

    async def happen(self, label, finding, seconds):
        await asyncio.sleep(seconds)
        self.world.note("acted", label, finding)

    def happen_in_a_thread(self, label, finding, seconds):
        self.world.note("acted", label, finding)

    def limit(self, label, seconds):
        """A simulated clock stands still, and asyncio runs timers of one instant in any order."""
        return seconds + self.tick / 2 + int("".join(filter(str.isdigit, label))) * 1e-6

    def tasks(self, parts):
        return [asyncio.create_task(self.run(part)) for part in parts]

    # Leaves.

    async def do_effect(self, label, seconds, parts):
        await self.act(label, "done", seconds)

    async def do_sync(self, label, seconds, parts):
        await self.act(label, "done", function=self.happen_in_a_thread)

    async def do_declined(self, label, seconds, parts):
        async def charge():
            await asyncio.sleep(seconds)
            raise DeclinedError(label, 402)

        try:
            await self.ctx.effect(charge, retry_safe=True)
        except DeclinedError as error:
            return [error.code, str(error)]
        except Exception as error:
            return repr(error)

    async def do_draw(self, label, seconds, parts):
        return [str(self.ctx.uuid()), self.ctx.random(), self.ctx.now().isoformat()]

    async def do_set(self, label, seconds, parts):
        names = await self.ctx.effect(set, ["ann", "bob", label], retry_safe=True)
        for place, name in enumerate(names - {"bob"}):
            await self.act(f"{label}.{place}", name)

    async def do_ask(self, label, seconds, parts):
        return (await self.ctx.ask([label, seconds], to_agent_id="clerk")).content

    async def do_map(self, label, seconds, parts):
        return await self.ctx.map("clerk", [[f"{label}.{n}", seconds] for n in range(2)], 1)

    async def do_take(self, label, seconds, parts):
        before = self.ctx.message.content
        return [before, [message.content for message in self.ctx.take_messages()]]

    async def do_sleep(self, label, seconds, parts):
        await self.ctx.sleep(seconds)

    async def do_send(self, label, seconds, parts):
        self.ctx.send(label, to_agent_id="user")

    async def do_flaky(self, label, seconds, parts):
        async def fetch():
            await asyncio.sleep(seconds)
            self.world.fail_once(label)

        await self.ctx.effect(fetch, retry_safe=True)

    async def do_stumble(self, label, seconds, parts):
        await self.ctx.sleep(seconds)
        self.world.fail_once(label)

    # Programs made of others.

    async def do_sequence(self, label, seconds, parts):
        for part in parts:
            await self.run(part)

    async def do_gather(self, label, seconds, parts):
        await asyncio.gather(*map(self.run, parts))

    async def do_group(self, label, seconds, parts):
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(self.run(part))

    async def do_as_completed(self, label, seconds, parts):
        with cancelling(self.tasks(parts)) as tasks:
            return [await each for each in asyncio.as_completed(tasks)]

    async def do_race(self, label, seconds, parts):
        with cancelling(self.tasks(parts)) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return [task.result() for task in tasks if task in done]

    async def do_patient(self, label, seconds, parts):
        with cancelling(self.tasks(parts)) as tasks:
            done, _ = await asyncio.wait(tasks, timeout=self.limit(label, seconds))
            await self.act(f"{label}.early", [task.result() for task in tasks if task in done])
            await asyncio.gather(*tasks)

    async def do_tardy(self, label, seconds, parts):
        with cancelling(self.tasks(parts)) as tasks:
            done, _ = await asyncio.wait(tasks, timeout=self.limit(label, seconds))
            await asyncio.gather(*tasks)
            return [task.result() for task in tasks if task in done]

    async def do_drain(self, label, seconds, parts):
        with cancelling(self.tasks(parts)) as tasks:
            pending = set(tasks)
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                finished = [task.result() for task in tasks if task in done]
                await self.act(f"{label}.{len(pending)}", finished)

    async def limited(self, limit, part):
        try:
            async with limit:
                await self.run(part)
        except TimeoutError:
            return "late"
        return "in time"

    async def do_timeout(self, label, seconds, parts):
        return await self.limited(asyncio.timeout(self.limit(label, seconds)), parts[0])

    async def do_ctx_timeout(self, label, seconds, parts):
        return await self.limited(self.ctx.timeout(self.limit(label, seconds)), parts[0])

    async def do_wait_for(self, label, seconds, parts):
        try:
            return await asyncio.wait_for(self.run(parts[0]), self.limit(label, seconds))
        except TimeoutError:
            return "late"

    async def do_nested(self, label, seconds, parts):
        async def inside(label):
            inner = Interpreter(self.ctx, self.world, self.tick, self.needs_approval)
            await inner.run(parts[0])
            return inner.acted_on

        self.acted_on |= await self.ctx.nested(inside, label)

    async def do_finally(self, label, seconds, parts):
        try:
            await self.run(parts[0])
        finally:
            self.ctx.send(label, to_agent_id="user")


@contextlib.contextmanager
def cancelling(tasks):
    try:
        yield tasks
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()


def team_of(program, tick=0.05, needs_approval=False, interpreter_class=Interpreter):
    """The roles that run *program*. Their `deps` is a `World`."""

    @role
    async def job(profile, state, ctx):
        interpreter = interpreter_class(ctx, ctx.deps, tick, needs_approval)
        await interpreter.run(program)
        return {"output": interpreter.acted_on}

    @role(trigger="message")
    async def clerk(profile, state, ctx):
        label, seconds = ctx.message.content
        await ctx.sleep(seconds)
        ctx.reply([label, ctx.random()])

    return [job, clerk]


OPTIONS = {"max_restarts": 50, "delivery_max_failures": 50, "restart_backoff_max": 0.02}


async def start(team):
    """Begin the job with its mail, or attach to it."""
    team.spawn("clerk", agent_id="clerk")
    if team.runtime.get_host(team.spawn("job", agent_id="job")).status == "created":
        team.runtime.pause("job")
    for content in MAIL:
        await team.send(content, to_agent_id="job", dedupe_key=content)
    team.runtime.resume("job")


def sent_to_user(snapshot):
    rows = snapshot["message_store"].items()
    return [row["content"] for key, row in rows if key.startswith("data/user/mail/")]


def check(program, world, output, sent):
    """Each effect happened at most once, and the output is what was acted on."""
    acted = world.entries("acted")
    repeated = [each for each, n in collections.Counter(map(json.dumps, acted)).items() if n > 1]
    assert not repeated, f"effects were repeated: {repeated}"
    assert len(sent) == len(set(sent)), f"messages were repeated: {sent}"
    for label, finding in json.loads(json.dumps(output)).items():
        assert [label, finding] in acted, f"the output has {label}: {finding}, not acted on"
    findings = collections.defaultdict(list)
    for label, finding in acted:
        findings[label].append(finding)
    # What followed an error may go another way once that error is gone.
    if not world.entries("failed"):
        assert all(len(each) == 1 for each in findings.values()), f"two branches ran: {findings}"
    if not kinds_in(program) & {"race", "timeout", "ctx_timeout", "wait_for", "flaky", "stumble"}:
        assert findings.keys() == output.keys()
