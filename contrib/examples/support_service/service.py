"""A support service with a durable session for each conversation.

    pip install fastapi uvicorn
    MODEL=openai:NAME python contrib/examples/support_service/service.py

It prints a key for each shop's web site and one for its staff. The site posts a customer's message
and streams the answer. If that ends in an approval, staff decide, even days later, and the site
posts the same message id again to get the answer. Until then, every message is turned away with
"waiting".

    curl -N -H "Authorization: Bearer $SITE_KEY" --json '{"id": "m1", "text": "Refund A1."}' \\
        http://127.0.0.1:8000/conversations/c1/messages
    curl -H "Authorization: Bearer $STAFF_KEY" --json '{"approve": true}' \\
        http://127.0.0.1:8000/conversations/c1/approvals/$APPROVAL_ID
"""

import asyncio
import collections
import contextlib
import logging
import os
import secrets
from typing import Annotated, NamedTuple

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Path
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from shops import sample_shops, support

from jianmu.swarm import AgentTeam, JianmuError, UnknownNameError, connect, open_store

AGENT = "support"
ConversationId = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{1,64}$")]

logger = logging.getLogger("support")


class Caller(NamedTuple):
    tenant: str
    is_staff: bool


class CustomerMessage(BaseModel):
    id: str = Field(min_length=1, max_length=64)
    text: str = Field(min_length=1, max_length=10_000)


class Decision(BaseModel):
    approve: bool
    reason: str = ""


class Conversations:
    """Keeps a session open only while a request uses it or its agent is at work."""

    def __init__(self, store, model, shops):
        self.store, self._model, self._shops = store, model, shops
        self._teams = {}
        self._users = collections.Counter()
        self._lock = asyncio.Lock()
        self._leaving = set()

    @contextlib.asynccontextmanager
    async def open(self, tenant, conversation):
        session = f"{tenant}/{conversation}"
        async with self._lock:
            if session not in self._teams:
                team = AgentTeam(
                    [support],
                    store=self.store,
                    session_id=session,
                    default_model_client=self._model,
                    deps=self._shops[tenant],
                )
                self._teams[session] = await team.start()
            self._users[session] += 1
        try:
            yield self._teams[session]
        finally:
            # A task, so that the work goes on when the client hangs up.
            task = asyncio.create_task(self._leave(session))
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)

    async def _leave(self, session):
        with contextlib.suppress(JianmuError):
            await self._teams[session].wait_idle()
        async with self._lock:
            self._users[session] -= 1
            if not self._users[session]:
                del self._users[session]
                await self._teams.pop(session).close()

    async def close(self):
        await asyncio.gather(*self._leaving)
        self.store.close()


def shown(approval):
    return {"id": approval.id, "tool": approval.name, "arguments": approval.arguments}


async def answer(team, message):
    """The events for one message: text as it is written, and then a reply or approvals."""
    team.spawn("support", agent_id=AGENT)
    if not await team.runtime.approvals():
        # The key lets the request outlive this stream, and a repeat attach to it.
        events = team.stream(message.text, to_agent_id=AGENT, dedupe_key=message.id)
        async with contextlib.aclosing(events):
            async for event in events:
                if event.event_type == "model_delta":
                    yield ServerSentEvent(event="text", data=event.payload["text"])
                elif event.event_type == "model_reset":
                    yield ServerSentEvent(event="reset", data="")
                elif event.event_type == "approval_requested":
                    break
            else:
                yield ServerSentEvent(event="reply", data=event.payload["content"])
                return
    yield ServerSentEvent(event="waiting", data=list(map(shown, await team.runtime.approvals())))


def create_app(store_url, model, shops, keys):
    """*keys* maps each API key to its `Caller`."""
    conversations = Conversations(open_store(store_url), model, shops)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        yield
        await conversations.close()

    async def anyone(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
        for key, caller in keys.items():
            if secrets.compare_digest(key.encode(), given.credentials.encode()):
                return caller
        raise HTTPException(401, "The key is not known.")

    async def staff(caller: Annotated[Caller, Depends(anyone)]):
        if not caller.is_staff:
            raise HTTPException(403, "Only staff may see or decide approvals.")
        return caller

    app = FastAPI(title="Support", lifespan=lifespan)

    @app.post("/conversations/{conversation}/messages", response_class=EventSourceResponse)
    async def post_message(
        conversation: ConversationId,
        message: CustomerMessage,
        caller: Annotated[Caller, Depends(anyone)],
    ):
        try:
            async with (
                conversations.open(caller.tenant, conversation) as team,
                contextlib.aclosing(answer(team, message)) as events,
            ):
                async for event in events:
                    yield event
        except JianmuError as error:
            logger.warning("Conversation %s of %s: %s", conversation, caller.tenant, error)
            yield ServerSentEvent(event="error", data=type(error).__name__)

    @app.get("/conversations/{conversation}/approvals")
    async def list_approvals(
        conversation: ConversationId, caller: Annotated[Caller, Depends(staff)]
    ):
        async with connect(conversations.store, f"{caller.tenant}/{conversation}") as client:
            return list(map(shown, await client.approvals()))

    @app.post("/conversations/{conversation}/approvals/{approval_id}", status_code=204)
    async def decide(
        conversation: ConversationId,
        approval_id: str,
        decision: Decision,
        caller: Annotated[Caller, Depends(staff)],
    ):
        async with conversations.open(caller.tenant, conversation) as team:
            try:
                if decision.approve:
                    await team.runtime.approve(approval_id)
                else:
                    await team.runtime.deny(approval_id, decision.reason)
            except UnknownNameError:
                raise HTTPException(404, "No such approval is waiting.") from None

    return app


if __name__ == "__main__":
    if "MODEL" not in os.environ:
        raise SystemExit("Set MODEL, such as MODEL=openai:NAME.")
    shops = sample_shops()
    keys = {secrets.token_urlsafe(): Caller(t, staff) for t in shops for staff in (False, True)}
    for key, caller in keys.items():
        print(caller.tenant, "staff" if caller.is_staff else "site", key, flush=True)
    store = os.environ.get("JIANMU_STORE", "sqlite:///support.db")
    app = create_app(store, os.environ["MODEL"], shops, keys)
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8000")))
