"""The requests that the page makes."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jianmu_core import Client, ConfigError, JianmuError, MessageStore, StoreError, connect
from jianmu_core.cli.kit import safe
from jianmu_studio.views import SessionViews

LARGEST_REQUEST = 1_000_000
SESSIONS_LISTED = 200

_SESSIONS_KEPT = 4
_OWNER_PATIENCE = 10.0


class _Query(pydantic.BaseModel):
    session: str
    agent: str | None = None
    window: float | None = pydantic.Field(None, gt=0)
    after: int = 0
    before: int | None = None


class _Action(pydantic.BaseModel):
    session: str
    action: Literal[
        "approve", "deny", "resolve", "redeliver", "send", "pause", "resume", "preempt", "kill"
    ]
    id: str
    """The approval, dead letter or agent."""
    text: str = ""
    is_json: bool = False
    to: str | None = None

    def apply(self, client: Client) -> Awaitable[object]:
        try:
            value = json.loads(self.text) if self.is_json else self.text
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"That is not JSON: {error}.") from None
        calls: dict[str, Callable[[], Awaitable[object]]] = {
            "approve": lambda: client.approve(self.id),
            "deny": lambda: client.deny(self.id, self.text),
            "resolve": lambda: client.resolve(self.id, value),
            "redeliver": lambda: client.redeliver(self.id, self.to),
            "send": lambda: client.send(value, to_agent_id=self.id),
            "pause": lambda: client.pause(self.id),
            "resume": lambda: client.resume(self.id),
            "preempt": lambda: client.preempt_agent(self.id),
            "kill": lambda: client.kill(self.id),
        }
        return calls[self.action]()


class Api:
    """Answers in JSON. Only `act` changes anything."""

    def __init__(self, store: MessageStore, first_session: str | None) -> None:
        self._store = store
        self._first_session = first_session
        self._views: dict[str, SessionViews] = {}
        self.routes = [
            _route("/sessions", self._sessions),
            _route("/team", self._team),
            _route("/agent", self._agent),
            _route("/conversation", self._conversation),
            _route("/act", self._act, "POST"),
        ]

    def close(self) -> None:
        """Stop reading logs."""
        for views in self._views.values():
            views.index.close()

    def _open(self, request: Request) -> tuple[SessionViews, _Query]:
        query = _Query.model_validate(dict(request.query_params))
        views = self._views.pop(query.session, None)
        self._views[query.session] = views or SessionViews(connect(self._store, query.session))
        if len(self._views) > _SESSIONS_KEPT:
            self._views.pop(next(iter(self._views))).index.close()
        return self._views[query.session], query

    async def _sessions(self, request: Request) -> Any:
        store = self._store
        infos = await asyncio.to_thread(store.sessions) if store.remote else store.sessions()
        listed = [{"id": info.id, "live": info.owned} for info in infos[:SESSIONS_LISTED]]
        return {"first": self._first_session, "sessions": listed}

    async def _team(self, request: Request) -> Any:
        views, query = self._open(request)
        return await views.team(query.window)

    async def _agent(self, request: Request) -> Any:
        views, query = self._open(request)
        return await views.agent(query.agent or "")

    async def _conversation(self, request: Request) -> Any:
        views, query = self._open(request)
        return await views.conversation(query.agent, query.after, query.before)

    async def _act(self, request: Request) -> Any:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > LARGEST_REQUEST:
                raise ConfigError(f"Studio takes at most {LARGEST_REQUEST:,} bytes at once.")
        action = _Action.model_validate_json(body)
        client = connect(self._store, action.session)
        try:
            await asyncio.wait_for(action.apply(client), _OWNER_PATIENCE)
        except TimeoutError:
            raise StoreError("The session's owner has not answered. It may yet apply it.") from None
        return {"applied": all(name != action.action for name, _ in await client.queued())}


def _route(path: str, answer: Callable[[Request], Awaitable[Any]], method: str = "GET") -> Route:
    async def respond(request: Request) -> Response:
        try:
            data, code = await answer(request), 200
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            data, code = {"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}."}, 400
        except JianmuError as error:
            data, code = {"error": safe(error)}, 503 if isinstance(error, StoreError) else 400
        body = json.dumps(data, separators=(",", ":")).encode()
        tag = f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'
        if code == 200 and request.headers.get("if-none-match") == tag:
            return Response(status_code=304)
        return Response(body, code, {"ETag": tag}, "application/json")

    return Route(path, respond, methods=[method])
