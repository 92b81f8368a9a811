"""Model-driven agents, with a scripted model or through the real OpenAI SDK."""

import asyncio
from functools import partial
from typing import Any

from contrib.benchmarks.harness import MODEL_SERVER, Meter, Workload, expect, scratch_file, service
from contrib.benchmarks.script import CROWD_LATENCY, CROWD_STEPS, SDK_STEPS, Script, conversation
from jianmu.swarm import SwarmRole
from jianmu_core import AgentTeam, Message, ModelRequest, ModelResponse, ToolCall, Usage, tool


class ScriptedClient:
    def __init__(self, script: Script) -> None:
        self.script = script

    async def complete(self, request: ModelRequest) -> ModelResponse:
        tail = request.messages[-1]
        last = int(tail.content) if tail.role == "tool" else 0
        if arguments := await self.script.next_arguments(last):
            return ModelResponse("", [ToolCall(f"c{last}", "add", arguments)], Usage(1, 1))
        return ModelResponse(self.script.answer, usage=Usage(1, 1))


def _team(script: Script, model: Any = None, store: str | None = None, **options: Any) -> AgentTeam:
    adder = SwarmRole("adder", tools=[tool(script.add)], max_iterations=script.steps + 2, **options)
    return AgentTeam([adder], default_model_client=model or ScriptedClient(script), store=store)


async def react(n: int, meter: Meter) -> int:
    script = Script(n)
    async with _team(script) as team:
        with meter:
            results = [await team.run("adder", "go") for _ in range(script.repeats)]
    return script.check([result.output for result in results])


async def crowd(n: int, meter: Meter, stalls: bool = False) -> int:
    script = Script(CROWD_STEPS, CROWD_LATENCY)
    async with _team(script) as team:
        with meter.with_stalls() if stalls else meter:
            results = await asyncio.gather(*(team.run("adder", "go") for _ in range(n)))
    return script.check([result.output for result in results])


async def durable_react(n: int, meter: Meter) -> int:
    script = Script(n)
    with scratch_file() as path:
        async with _team(script, store=f"sqlite:///{path}") as team:
            with meter:
                result = await team.run("adder", "go", agent_id="adder")
        kilobytes = sum(file.stat().st_size for file in path.parent.iterdir()) / 1000
        meter.figures.update(file_kb=kilobytes, step_kb=kilobytes / n)
        async with _team(script, store=f"sqlite:///{path}") as team:
            stored = [each for each in await team.history("adder") if each.role == "tool"]
    expect("stored tool results", len(stored), n)
    return script.check([result.output])


async def sdk(n: int, meter: Meter) -> int:
    script = Script(SDK_STEPS)
    model = {"use": "openai:scripted", "base_url": service(MODEL_SERVER), "api_key": "unused"}
    earlier = [Message(text, role=role) for role, text in conversation(n)]
    # The peers send one tool's schema, so the team's own tools are left out.
    async with _team(script, model, runtime_tool_names=[]) as team:
        # The first call makes the SDK's client, which the peers do before the clock starts too.
        await team.runtime.resolve_model(model).complete(ModelRequest([Message("go")]))
        with meter:
            result = await team.run("adder", "go", state={"messages": earlier})
    meter.figures["message_us"] = meter.figures["cpu_s"] * 1e6 / (script.steps * n)
    return script.check_remote(result.output, n)


WORKLOADS: dict[str, Workload] = {
    "react": react,
    "crowd": crowd,
    "busy_models": partial(crowd, stalls=True),
    "durable_react": durable_react,
    "sdk": sdk,
}
