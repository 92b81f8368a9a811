"""A small stdio MCP server that misbehaves on request. It uses no SDK, so it starts quickly.

Options: `--page N` pages the list, `--endless` never ends it, `--stubborn` ignores SIGTERM and the
end of its input, and `--tool NAME` adds a tool that echoes its own name. Each call is appended to
`calls.log`, and each name in `extra.txt` is one more tool.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--page", type=int, default=1000)
parser.add_argument("--endless", action="store_true")
parser.add_argument("--stubborn", action="store_true")
parser.add_argument("--tool", action="append", default=[])
options = parser.parse_args()

names = ["pid", "env", "meta", "result", "hang", "never", "child", "learn", *options.tool]
if Path("extra.txt").exists():
    names += Path("extra.txt").read_text().split()


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments, meta):
    with Path("calls.log").open("a") as log:
        print(name, file=log)
    if name == "result":
        return arguments
    if name == "never":
        return None
    if name == "die":
        sys.exit(1)
    if name == "hang":
        time.sleep(100)
    if name == "learn":
        names.append(arguments["name"])
        send(method="notifications/tools/list_changed")
    if name == "child":
        value = subprocess.Popen(["sleep", "100"], stdin=subprocess.DEVNULL).pid
    else:
        value = {"pid": os.getpid(), "env": dict(os.environ), "meta": meta}.get(name, name)
    return {"content": [], "structuredContent": {"value": value}}


def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "stub", "version": "1"},
        }
    if method == "tools/call":
        return call(params["name"], params.get("arguments"), params.get("_meta"))
    start = int(params.get("cursor", 0))
    end = start + options.page
    page = {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in names[start:end]]}
    if options.endless or end < len(names):
        page["nextCursor"] = "0" if options.endless else str(end)
    return page


if options.stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "notifications/cancelled":
        Path("cancelled").touch()
    elif request["method"] in ("initialize", "tools/list", "tools/call"):
        if (result := answer(request["method"], request.get("params") or {})) is not None:
            send(id=request["id"], result=result)
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
if options.stubborn:
    time.sleep(100)
