"""A team that finds copy-pasted Python functions: `jianmu run contrib/examples/clones FOLDER`.

The boss maps files over scanners. Each scanner sends the fingerprints of its file's functions to
the indexer, which groups the matches.
"""

from collections import defaultdict

from fingerprints import list_files, scan_file

from jianmu_core import role


@role
async def boss(profile, state, ctx):
    listing = await ctx.effect(list_files, profile.task or ".", retry_safe=True)
    indexer_id = ctx.spawn("indexer")
    jobs = [
        {"root": listing["root"], "file": file, "indexer": indexer_id} for file in listing["files"]
    ]
    problems = await ctx.map("scanner", jobs, concurrency=4)
    # A mailbox keeps send order, so the indexer has every scanner's mail before this.
    groups = (await ctx.ask("report", to_agent_id=indexer_id)).content
    unreadable = listing["unreadable"] | {
        file: str(problem)
        for file, problem in zip(listing["files"], problems, strict=True)
        if problem
    }
    return {
        "output": {
            "files": len(jobs),
            "unreadable": unreadable,
            "clones": groups,
        }
    }


@role(trigger="message")
async def scanner(profile, state, ctx):
    job = ctx.message.content
    scan = await ctx.effect(scan_file, job["root"], job["file"], retry_safe=True)
    if scan["functions"]:
        ctx.send(scan["functions"], to_agent_id=job["indexer"])
    ctx.reply(scan["problem"])


@role(trigger="message")
def indexer(profile, state, ctx):
    if ctx.message.content != "report":
        state.append("files", ctx.message.content)
        return
    copies = defaultdict(list)
    for functions in state.view("files", []):
        for fingerprint, lines, place in functions:
            copies[fingerprint].append((place, lines))
    groups = [
        {"lines": min(lines for _, lines in found), "copies": sorted(place for place, _ in found)}
        for found in copies.values()
        if len(found) > 1
    ]
    groups.sort(key=lambda group: (-group["lines"] * (len(group["copies"]) - 1), group["copies"]))
    ctx.reply(groups)
