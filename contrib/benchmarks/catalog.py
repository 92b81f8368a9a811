"""Every benchmark, with its sizes and targets."""

from contrib.benchmarks.harness import MODEL_SERVER, POSTGRES
from contrib.benchmarks.rows import OURS, Benchmark, Case, Growth, Reading, Versus

FRAMEWORK = "peers.agent_framework"
AGENT_CHAT = "peers.autogen_chat"
AUTOGEN = "peers.autogen_core"
DBOS = "peers.dbos"
LANGGRAPH = "peers.langgraph"
PYKKA = "peers.pykka"

# A heap ten times the size misses caches and takes longer to collect, even when work is linear.
LINEAR = 2


def ours(workload: str, n: int) -> Case:
    return Case(OURS, workload, n)


def versus(
    title: str, case: Case, targets: dict[str, float | None], figure: str = "us"
) -> list[Versus]:
    """Rows for the peers that do the same workload at the same size."""
    return [
        Versus(title, case, Case(peer, case.workload, case.n), target, figure)
        for peer, target in targets.items()
    ]


def compared(
    workload: str, n: int, title: str, targets: dict[str, float | None], service: str | None = None
) -> Benchmark:
    return Benchmark(workload, versus(title, ours(workload, n), targets), service=service)


def tenfold(workload: str, n: int, title: str) -> Benchmark:
    return Benchmark(workload, [Growth(title, ours(workload, n), ours(workload, 10 * n), LINEAR)])


def stall(workload: str, n: int, title: str) -> Benchmark:
    return Benchmark(workload, [Reading(title, ours(workload, n), "stall_ms")])


def _react() -> Benchmark:
    at = {steps: ours("react", steps) for steps in (10, 100, 1000)}
    rows = [
        *versus("ReAct step, in runs of 10", at[10], {FRAMEWORK: 4, AGENT_CHAT: None}),
        *versus("ReAct step, in runs of 100", at[100], {FRAMEWORK: None}),
        *versus("ReAct step, in a run of 1,000", at[1000], {AGENT_CHAT: 15, FRAMEWORK: None}),
    ]
    return Benchmark("react", [*rows, Growth("ReAct step, in a run of n", at[100], at[1000], 1)])


def _crowd() -> Benchmark:
    title = "1,000 concurrent model agents, until the last ends"
    return Benchmark("crowd", versus(title, ours("crowd", 1000), {FRAMEWORK: 2}, "wall_s"))


def _spawn() -> Benchmark:
    case, used = ours("spawn", 10_000), "Memory of an agent that has answered once"
    rows = versus("Spawn and ask, each of 10,000 agents", case, {AUTOGEN: 4})
    return Benchmark("spawn", [*rows, *versus(used, case, {AUTOGEN: None}, "kb_each")])


def _idle() -> Benchmark:
    function, tree = ours("idle_function", 10_000), ours("idle_tree", 10_000)
    peer = Case(AUTOGEN, "idle", 10_000)
    rows = (
        Versus("Memory of a new, idle agent", function, peer, figure="kb_each"),
        Reading("Resident idle agent, function role", function, "kb_each", 2),
        Reading("Resident idle agent, three-node tree", tree, "kb_each", 4),
    )
    return Benchmark("idle", rows)


def _sdk() -> Benchmark:
    title = "ReAct step through the OpenAI SDK with 200 messages, CPU"
    rows = versus(title, ours("sdk", 200), {FRAMEWORK: None, AGENT_CHAT: None}, "cpu_us")
    return Benchmark("sdk", rows, service=MODEL_SERVER)


def _sdk_history() -> Benchmark:
    title = "OpenAI SDK with a history of n: CPU for a message sent"
    row = Growth(title, ours("sdk", 200), ours("sdk", 2000), LINEAR, "message_us")
    return Benchmark("sdk_history", [row], service=MODEL_SERVER)


def _flat(workload: str, n: int, what: str) -> Benchmark:
    case = ours(workload, n)
    rows = (
        Reading(f"Memory after {n:,} {what}", case, "end_mb"),
        Reading("... over the memory after half of them", case, "growth", 1.05),
    )
    return Benchmark(workload, rows, once=True)


def _parked() -> Benchmark:
    case = ours("parked", 1_000_000)
    rows = (
        Reading("1,000,000 parked agents in one SQLite session: peak memory", case, "peak_mb", 300),
        Reading("... opening it in a new process, to an agent's reply", case, "open_ms", 1000),
        Reading("... spawning one of them", case, "us"),
        Reading("... the file", case, "file_mb"),
    )
    return Benchmark("parked", rows, once=True)


def _sessions() -> Benchmark:
    case = ours("sessions", 5000)
    rows = (
        Reading("5,000 sessions at work together on one SQLite file: peak memory", case, "peak_mb"),
        Reading("... opening one and running a job of two agents", case, "us"),
    )
    return Benchmark("sessions", rows, once=True)


def _stored() -> Benchmark:
    short, long = ours("durable_react", 300), ours("durable_react", 3000)
    rows = (
        Reading("SQLite file after a ReAct run of 300 steps", short, "file_kb", 400),
        Reading("... and of 3,000 steps", long, "file_kb"),
        Growth("Stored size of a ReAct run of n steps: a step", short, long, 1.1, "step_kb"),
    )
    return Benchmark("stored", rows, once=True)


_PEERS = [
    compared(
        "pingpong",
        10_000,
        "Ping-pong between two trees, a message",
        {AUTOGEN: 5, PYKKA: 2, FRAMEWORK: None, LANGGRAPH: None},
    ),
    compared(
        "fanout",
        500,
        "Fan-out to 100 function roles, a delivery",
        {AUTOGEN: 8, PYKKA: None, FRAMEWORK: None},
    ),
    _spawn(),
    _idle(),
    _react(),
    _crowd(),
    _sdk(),
    compared("sqlite_hop", 1000, "Durable hop on SQLite, 1 pair", {LANGGRAPH: 2, DBOS: None}),
    compared("sqlite_hops", 20, "Durable hop on SQLite, 50 pairs", {LANGGRAPH: 10}),
    compared("durable_react", 300, "Durable ReAct step on SQLite", {DBOS: 3}),
    compared("postgres_hop", 300, "Durable hop on PostgreSQL, 1 pair", {DBOS: 1.5}, POSTGRES),
    compared("postgres_hops", 20, "Durable hop on PostgreSQL, 50 pairs", {DBOS: 4}, POSTGRES),
    compared("start_up", 3, "Start Python, import, and ask an agent", {FRAMEWORK: 1, AUTOGEN: 1}),
]

_SCALE = [
    _flat("endless_mail", 1_000_000, "messages between two trees"),
    _flat("churn", 100_000, "agents were spawned, asked and killed"),
    _parked(),
    _sessions(),
    _stored(),
]

_WIDE = [
    tenfold("async_roles", 200, "n async roles: a message"),
    tenfold("async_nodes", 200, "n trees with an `AsyncNode`: a message"),
    tenfold("ask", 300, "n asks in turn from one node: an ask"),
    tenfold("ask_sqlite", 50, "The same on SQLite"),
    tenfold("gather", 200, "n asks at once, each of a new agent: an ask"),
    tenfold("map", 500, "`ctx.map` over n items: an item"),
    tenfold("map_sqlite", 150, "The same on SQLite"),
    tenfold("deep_tree", 10, "A tree n levels deep: a level"),
    tenfold("wide_tree", 100, "A `Sequence` of n leaves: a leaf"),
    tenfold("wide_async_tree", 100, "A `Sequence` of n async leaves: a leaf"),
    tenfold("parallel_tree", 100, "A `Parallel` of n async leaves: a leaf"),
    tenfold("typed_state", 1000, "Typed state with a list of n models: an ask that appends"),
    tenfold("large_state", 1000, "State with n keys and n items on SQLite: an ask that writes"),
    tenfold("large_text", 100, "Text messages of n KB on SQLite: a KB"),
    tenfold("large_json", 100, "JSON messages of n KB on SQLite: a KB"),
    tenfold("topics", 500, "n topics with a subscriber each: a message"),
    tenfold("subscriptions", 200, "One agent on n topics, on SQLite: a message"),
    tenfold("backlog_grows", 500, "One `WaitMessage(match=)` refusing n arrivals: an arrival"),
    tenfold("backlog_picks", 500, "New waits behind a backlog of n: a message examined"),
    tenfold("beside_sleepers", 300, "`team.run` beside n sleeping agents: a job"),
    tenfold("streams", 100, "n `team.stream` calls at once: a call"),
    tenfold("full_mailbox", 100, "n callers waiting for room in one mailbox: a send"),
    tenfold("stepping", 200, "Manual stepping of n agents: a step"),
    tenfold("kill_family", 300, "Killing a family of n on SQLite: an agent"),
    tenfold("snapshot", 100, "Saving and restoring a snapshot of n agents: an agent"),
    tenfold("subscriber", 1000, "n messages with an event subscriber: a message"),
    tenfold("tracing", 200, "n messages with OTLP tracing on: a message"),
    _sdk_history(),
    tenfold("mcp", 20, "n MCP calls over stdio: a call"),
    tenfold("command_line", 3, "`jianmu run` on a project of n roles: the command"),
    stall("busy", 300, "50 pairs in memory"),
    stall("busy_sqlite", 30, "50 pairs on SQLite"),
    stall("slow_disk", 3, "50 pairs on a disk that takes 50 ms for each commit"),
    stall("slowing_disk", 15, "50 pairs on a quick disk that turns that slow"),
    stall("busy_models", 1000, "1,000 model agents that start together"),
]

SUITES = {"peers": _PEERS, "scale": _SCALE, "wide": _WIDE}
BENCHMARKS = {each.name: each for suite in SUITES.values() for each in suite}
