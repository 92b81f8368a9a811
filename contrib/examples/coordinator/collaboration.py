"""Two behaviour trees that exchange a task and a reply.

Run it with `jianmu run contrib/examples/coordinator "a task"`, or as a script to step it by hand.
"""

import asyncio

from py_trees.composites import Sequence

from jianmu_core import AgentRuntime, Node, SendMessage, SpawnAgent, Status, WaitMessage


class PrepareTaskNode(Node):
    def update(self):
        task = self.state_manager.get("task") or "say hello"
        self.state_manager.update({"request": f"Please {task}"})
        return Status.SUCCESS


class CaptureReplyNode(Node):
    def update(self):
        reply = self.ctx.message.content
        self.state_manager.update({"final_reply": reply, "output": reply})
        return Status.SUCCESS


class BuildWorkerReplyNode(Node):
    def update(self):
        request = self.ctx.message
        self.state_manager.update(
            {"reply_to": request.sender_id, "reply": f"Done: {request.content}"}
        )
        return Status.SUCCESS


class CoordinatorRole:
    name = "coordinator"

    def build_tree(self, profile):
        steps = [
            SpawnAgent("SpawnWorker", role="worker", output_key="worker_id", reuse_if_present=True),
            PrepareTaskNode(),
            SendMessage("SendTaskToWorker", to_agent_key="worker_id", content_key="request"),
            WaitMessage("WaitWorkerReply"),
            CaptureReplyNode(),
        ]
        return Sequence("CoordinatorFlow", memory=True, children=steps)


class WorkerRole:
    name = "worker"

    def build_tree(self, profile):
        steps = [
            WaitMessage("WaitTask"),
            BuildWorkerReplyNode(),
            SendMessage("SendReply", to_agent_key="reply_to", content_key="reply"),
        ]
        return Sequence("WorkerFlow", memory=True, children=steps)


async def main():
    async with AgentRuntime(roles=[CoordinatorRole(), WorkerRole()], auto_start=False) as runtime:
        runtime.subscribe_events(lambda event: print(event.event_type, event.agent_id[:11]))
        runtime.spawn("coordinator", "tidy the desk", agent_id="coordinator")
        await runtime.run_until_idle()
        print(runtime.get_host("coordinator").state.get("final_reply"))


if __name__ == "__main__":
    asyncio.run(main())
