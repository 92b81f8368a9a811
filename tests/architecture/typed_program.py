"""What users write. Each line that ends in `# wrong` must be an error, and no other line."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, assert_type

from jianmu_core import (
    AgentProfile,
    AgentRuntime,
    AgentTeam,
    Message,
    RunContext,
    RuntimeView,
    StateManager,
    ToolContext,
    connect,
    role,
    tool,
)


@dataclass
class Deps:
    key: str


@dataclass
class Quote:
    euros: int


def quote(shop: str, *, days: int = 1) -> Quote:
    return Quote(days)


async def fetch(page: int) -> list[str]:
    return []


async def charge(euros: int, idempotency_key: str) -> bytes:
    return b""


@tool
def look_up(name: str, ctx: ToolContext[Deps]) -> str:
    print(ctx.deps.typo)  # wrong
    return ctx.deps.key


@role
async def buyer(profile: AgentProfile, state: StateManager, ctx: RunContext[Deps]) -> None:
    assert_type(ctx.deps.key, str)
    print(ctx.deps.typo)  # wrong
    assert_type(ctx.runtime.is_alive("a"), bool)
    ctx.runtime.puase("a")  # wrong
    ctx.spawn("buyer", grups=["a"])  # wrong
    assert_type(await ctx.ask("?", to_agent_id="a"), Message)

    assert_type(await ctx.effect(quote, "a"), Quote)
    assert_type(await ctx.effect(quote, "a", days=2), Quote)
    assert_type(await ctx.effect(quote, "a", days=2, retry_safe=True), Quote)
    assert_type(await ctx.effect(fetch, 1), list[str])
    assert_type(await ctx.effect(fetch, page=1), list[str])
    assert_type(await ctx.effect(fetch, 1, retry_safe=True, timeout=5), list[str])
    assert_type(await ctx.effect(charge, 10, needs_approval=True), bytes)
    assert_type(await ctx.effect(charge, 10), bytes)
    assert_type(await ctx.nested(fetch, 1), list[str])
    await ctx.effect(quote, 1)  # wrong
    await ctx.effect(quote, "a", dyas=2)  # wrong
    await ctx.effect(fetch)  # wrong
    await ctx.effect(fetch, "one")  # wrong
    await ctx.effect(fetch, "one", retry_safe=True)  # wrong


@role(trigger="message")
def untyped_deps(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    print(ctx.deps.anything)


def muddled(profile: AgentProfile, ctx: RunContext, state: StateManager) -> None: ...


role(muddled)  # wrong
role(trigger="mesage")  # wrong


async def main() -> None:
    AgentTeam([buyer], stoer="memory:")  # wrong
    AgentRuntime([buyer], max_restarts="5")  # wrong
    AgentTeam.from_config(".", sesion_id="a")  # wrong
    async with AgentTeam([buyer], store="memory:", project_dir="here", deps=Deps("k")) as team:
        assert_type((await team.run("buyer", output_type=Quote)).output, Quote)
        assert_type((await team.run("buyer", output_type=list[Quote])).output, list[Quote])
        print((await team.run("buyer")).output.anything)
        assert_type(await team.start("buyer"), str)
        await team.run("buyer", output_type=Quote | None)
        await team.run("buyer", output_type=Literal["a", "b"])
        await team.run("buyer", output_type=Quote(1))  # wrong
        team.defaults.model_client = "openai:gpt-5"
        async with aclosing(team.follow()), aclosing(team.stream("?", to_agent_id="a")):
            pass
        view: RuntimeView = team.runtime
        print(view)
        await team.run("buyer", agent="a")  # wrong
    async with connect("memory:") as client:
        assert_type((await client.wait("a", output_type=Quote)).output, Quote)
