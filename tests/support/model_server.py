"""A scripted loopback server that speaks Chat Completions and Anthropic Messages, streamed or not.

    with ModelServer([call("add", a=1, b=2), "It is 3."]) as server:
        AgentTeam(default_model_client=server.model(), ...)     # in this process
        jianmu("run", project, "Add 1 and 2.", env=server.env)  # or in another

A script is a list of steps, or a function from a `Request` to a step. A step is text, a `Call`, a
list of calls, a `Reply`, a `Raw` response, or a function from the `Request` to one of those. Like
the real services, the server refuses a history in which calls and results are not paired.
"""

import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

KEY = "sk-scripted-0123456789"
_PATHS = {"/v1/chat/completions": "openai", "/v1/messages": "anthropic"}


@dataclass
class Call:
    """A tool call. Text as `arguments` is sent as it is, so that it can be broken JSON."""

    name: str
    arguments: Any = field(default_factory=dict)
    id: str | None = None


def call(name, /, **arguments):
    return Call(name, arguments)


@dataclass
class Reply:
    """An answer. `cut_after` drops the connection after that many events of a stream."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str | None = None
    truncated: bool = False
    input_tokens: int = 10
    output_tokens: int = 5
    cut_after: int | None = None


@dataclass
class Raw:
    """A response exactly as given: a `body` (JSON, or text as it is), or a stream of `events`."""

    body: Any = None
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    events: list[Any] | None = None
    cut: bool = False


def error(status, message, headers=None, **fields):
    """A failure, in a form that both protocols read."""
    return Raw({"type": "error", "error": {"message": message, **fields}}, status, headers or {})


@dataclass
class Request:
    """What a client sent. The properties read the same for both protocols."""

    provider: str
    body: dict[str, Any]
    headers: dict[str, str]
    port: int

    @property
    def turns(self):
        """`(role, text)` for each message. The roles are system, user, assistant and tool."""
        turns = [("system", _text(self.body["system"]))] if "system" in self.body else []
        for message in self.body["messages"]:
            content = message.get("content")
            if self.provider == "openai" or message["role"] == "assistant":
                turns.append((message["role"], _text(content)))
                continue
            for block in _blocks(content):
                if block["type"] == "tool_result":
                    turns.append(("tool", _text(block.get("content"))))
                elif block["type"] == "text":
                    turns.append(("user", block["text"]))
        return turns

    @property
    def system(self):
        return "\n".join(text for role, text in self.turns if role == "system")

    @property
    def results(self):
        """The text of every tool result so far."""
        return [text for role, text in self.turns if role == "tool"]

    @property
    def last(self):
        """The text of the last message."""
        return self.turns[-1][1]

    @property
    def tools(self):
        """The names of the tools on offer."""
        return [each.get("function", each)["name"] for each in self.body.get("tools", ())]


class ModelServer:
    """Serves while its `with` block lasts. Leaving the block raises what a script raised."""

    def __init__(self, script=()):
        self.script = script if callable(script) else list(script)
        self.requests = []
        self._faults = []
        self._ids = itertools.count(1)
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.base_urls = {"openai": f"{self.url}/v1", "anthropic": self.url}
        self.env = {
            "OPENAI_BASE_URL": self.base_urls["openai"],
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.base_urls["anthropic"],
            "ANTHROPIC_API_KEY": KEY,
        }

    def model(self, provider="openai", **options):
        """The value of `default_model_client`, or of `model:` in jianmu.yaml, for this server."""
        where = {"base_url": self.base_urls[provider], "api_key": KEY}
        return {"use": f"{provider}:scripted", **where, **options}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._http.shutdown()
        self._http.server_close()
        if self._faults:
            raise self._faults[0]

    def respond(self, request):
        self.requests.append(request)
        try:
            _check_history(request)
            assert self.script, f"The script has no step left for {request.last!r}."
            step = self.script if callable(self.script) else self.script.pop(0)
            while callable(step):
                step = step(request)
            return step if isinstance(step, Raw) else self._rendered(_reply_of(step), request)
        except Exception as fault:
            self._faults.append(fault)
            return error(400, f"The scripted server failed: {fault!r}")

    def _rendered(self, reply, request):
        calls = [Call(c.name, c.arguments, c.id or f"call_{next(self._ids)}") for c in reply.calls]
        whole, streamed = _RENDERERS[request.provider]
        if not request.body.get("stream"):
            return Raw(whole(reply, calls), cut=reply.cut_after is not None)
        events = list(streamed(reply, calls, request))
        return Raw(events=events[: reply.cut_after], cut=reply.cut_after is not None)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client that is cancelled or killed hangs up, which is no fault of the script."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if provider := _PATHS.get(self.path.partition("?")[0]):
            headers = {name.lower(): value for name, value in self.headers.items()}
            raw = self.server.owner.respond(
                Request(provider, body, headers, self.client_address[1])
            )
        else:
            raw = Raw("404 page not found", 404)
        if raw.events is not None:
            kind, text = "text/event-stream", "".join(map(_event_text, raw.events))
        elif isinstance(raw.body, str):
            kind, text = "text/html", raw.body
        else:
            kind, text = "application/json", json.dumps(raw.body)
        payload = text.encode()
        self.send_response(raw.status)
        sent = {"Content-Type": kind, "Content-Length": len(payload) + raw.cut, **raw.headers}
        for name, value in sent.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)
        self.close_connection |= raw.cut

    def log_message(self, *args):
        pass


def _event_text(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _reply_of(step):
    if isinstance(step, str):
        return Reply(step)
    if isinstance(step, Call | list):
        return Reply(calls=step if isinstance(step, list) else [step])
    assert isinstance(step, Reply), f"{step!r} is not a step."
    return step


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content):
    return "\n".join(block["text"] for block in _blocks(content) if block["type"] == "text")


def _check_history(request):
    waiting = []
    for message in request.body["messages"]:
        blocks = _blocks(message.get("content"))
        if request.provider == "anthropic":
            assert blocks, "A message has no content."
            assert all(b["text"].strip() for b in blocks if b["type"] == "text"), "Blank text."
        for item in blocks if request.provider == "anthropic" else [message]:
            if answered := item.get("tool_call_id") or item.get("tool_use_id"):
                assert answered in waiting, f"The result for {answered} follows no call."
                waiting.remove(answered)
            elif item.get("type") != "tool_use":
                assert not waiting, f"The calls {waiting} are not followed by their results."
        waiting += [block["id"] for block in blocks if block["type"] == "tool_use"]
        for each in message.get("tool_calls", ()):
            assert isinstance(json.loads(each["function"]["arguments"]), dict)
            waiting.append(each["id"])
    assert not waiting, f"The calls {waiting} have no results."


def _words(text):
    return re.findall(r"\s*\S+|\s+", text or "")


def _arguments(each):
    return each.arguments if isinstance(each.arguments, str) else json.dumps(each.arguments)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat(reply, calls):
    message = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": _arguments(c)},
            }
            for c in calls
        ]
    reason = "length" if reply.truncated else "tool_calls" if calls else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens},
    }


def chunk(finish_reason=None, **delta):
    """One event of a Chat Completions stream."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]}


def _chat_events(reply, calls, request):
    whole = _chat(reply, calls)
    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=word) for word in _words(reply.reasoning))
    yield from (chunk(content=word) for word in _words(reply.text))
    for index, each in enumerate(calls):
        function = {"name": each.name, "arguments": ""}
        start = {"index": index, "id": each.id, "type": "function", "function": function}
        yield chunk(tool_calls=[start])
        for half in _halves(_arguments(each)):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield chunk(whole["choices"][0]["finish_reason"])
    if request.body.get("stream_options", {}).get("include_usage"):
        yield {**chunk(), "choices": [], "usage": whole["usage"]}
    yield "[DONE]"


def _message(reply, calls):
    content = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": "signed"})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    content += [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls
    ]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "max_tokens" if reply.truncated else "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def _message_events(reply, calls, request):
    whole = _message(reply, calls)
    usage = {"input_tokens": reply.input_tokens, "output_tokens": 1}
    begun = {**whole, "content": [], "stop_reason": None, "usage": usage}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            start = {**block, "input": {}}
            halves = _halves(_arguments(Call(block["name"], block["input"])))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
        else:
            kind = block["type"]
            start = {"type": kind, kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: word} for word in _words(block[kind])]
            if "signature" in block:
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": reply.output_tokens}}
    yield {"type": "message_stop"}


_RENDERERS = {"openai": (_chat, _chat_events), "anthropic": (_message, _message_events)}
