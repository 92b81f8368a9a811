"""What must hold once a job has ended, however often it was killed."""

from collections import Counter, defaultdict

CALLS = ("pay", "fetch", "think")


def faults(entries, outcome, calm_entries, calm_outcome):
    """Compare a job with an undisturbed one."""
    yield from repeats(entries)
    made, expected = ({e[1:3] for e in each if e.kind in CALLS} for each in (entries, calm_entries))
    yield from (f"never happened: {kind} {key}" for kind, key in sorted(expected - made))
    yield from (f"should not have happened: {kind} {key}" for kind, key in sorted(made - expected))
    for part in sorted(outcome.keys() | calm_outcome.keys()):
        if outcome.get(part) != calm_outcome.get(part):
            yield f"{part} differs:\n  is   {outcome.get(part)}\n  not  {calm_outcome.get(part)}"


def repeats(entries):
    """What happened more often than it may. This can be asked before the job has ended."""
    finished = set()
    tokens = defaultdict(set)
    counts = Counter()
    for life, kind, key, token in entries:
        if kind == "finished":
            finished.add(key)
        elif kind in CALLS and key in finished:
            yield f"repeated after it had finished: {kind} {key}"
        elif kind in ("pay", "received"):
            counts[kind, key, "ever"] += 1
        elif kind in CALLS:
            counts[kind, key, life] += 1
            tokens[key].add(token)
    yield from (
        f"happened {n} times: {kind} {key}" for (kind, key, _), n in counts.items() if n > 1
    )
    yield from (f"changed its idempotency key: {key}" for key in tokens if len(tokens[key]) > 1)
