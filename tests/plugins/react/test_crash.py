"""The process dies in the middle of a response's tool calls."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, sys
from jianmu.swarm import AgentTeam, ModelResponse, SwarmRole, ToolCall

async def quick() -> str:
    print("quick ran", flush=True)
    return "quick result"

async def fatal() -> str:
    while "tool_finished" not in [event.event_type for event in team.runtime.event_bus.get_all()]:
        await asyncio.sleep(0.001)
    print("fatal ran", flush=True)
    os._exit(9)

class Model:
    async def complete(self, request):
        print("model called", flush=True)
        if results := [each.content for each in request.messages if each.role == "tool"]:
            return ModelResponse(", ".join(results))
        return ModelResponse("", [ToolCall("1", "quick"), ToolCall("2", "fatal")])

async def main():
    async with team:
        for approval in await team.runtime.approvals():
            print(approval.name, approval.reason)
            await team.runtime.resolve(approval.id, "checked by hand")
        print((await team.run("agent", "go", agent_id="a")).output)

role = SwarmRole("agent", model_client=Model(), tools=[quick, fatal])
team = AgentTeam([role], store=sys.argv[1])
asyncio.run(main())
"""


def test_a_crash_repeats_no_model_call_and_no_tool(tmp_path):
    command = [sys.executable, "-c", PROGRAM, f"sqlite:///{tmp_path}/team.db"]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, timeout=60) for _ in range(2)
    )
    assert (first.returncode, first.stdout) == (9, "model called\nquick ran\nfatal ran\n")
    assert second.stdout == "fatal outcome_unknown\nmodel called\nquick result, checked by hand\n"
