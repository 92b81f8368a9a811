"""Who may talk to Studio: the person who has its link, from its own page, on this machine."""

from __future__ import annotations

import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Guard:
    """Refuses foreign requests, and gives every response the headers that confine the page.

    The token is the first part of the path, not a cookie, because a browser sends a cookie to
    every port of a host, and so to any other server on this machine.
    """

    def __init__(self, app: ASGIApp, token: str, port: int, script_hash: str) -> None:
        self._app = app
        self._prefix = f"/{token}/".encode()
        self._hosts = {f"127.0.0.1:{port}", f"localhost:{port}"}
        policy = (
            "default-src 'none'",
            f"script-src 'self' 'sha256-{script_hash}'",
            "style-src 'self'",
            "img-src 'self'",
            "connect-src 'self'",
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",
        )
        self._headers = {
            "Content-Security-Policy": "; ".join(policy),
            "Cache-Control": "no-store",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        refusal = self._refusal(scope)
        app = self._app if refusal is None else PlainTextResponse(refusal, 403)
        await app(scope, receive, send_confined)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host")
        # A site that points its own name at 127.0.0.1 still sends that name.
        if host not in self._hosts:
            return "Studio answers only at 127.0.0.1 or localhost, on its own port."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Studio answers only its own page."
        if not hmac.compare_digest(scope["raw_path"][: len(self._prefix)], self._prefix):
            return "Open the whole link that `jianmu studio` printed. It holds the token."
        return None
