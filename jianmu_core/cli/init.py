"""`jianmu init`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from jianmu_core import ConfigError
from jianmu_core.cli import kit

_PLAIN_YAML = """\
entry: boss
roles:
  boss: {use: "roles:boss"}
  counter: {use: "roles:counter"}
"""

_PLAIN_ROLES = '''\
"""A boss splits its task into sentences, and counters count the words in each."""

from jianmu_core import role


@role(trigger="message")
def counter(profile, state, ctx):
    ctx.reply(len(ctx.message.content.split()))


@role
async def boss(profile, state, ctx):
    sentences = [part for part in (profile.task or "").split(".") if part.strip()]
    counts = await ctx.map("counter", sentences)
    return {"output": {"sentences": len(sentences), "words": sum(counts)}}
'''

_MODEL_YAML = """\
entry: lead
model:
  use: {model}
  # base_url: http://localhost:8080/v1   # for a local server
roles:
  lead:
    system_prompt: >
      You lead a small team. Have a researcher work on each part of the question, and a
      reviewer check the result. Then give the final answer.
    can_create: [researcher, reviewer]
    tools:
      - {{use: "team_tools:save_report", needs_approval: true}}
    budget: {{max_tokens: 200000}}
  researcher:
    description: Works on one part of a question.
    system_prompt: Answer the part that you are given, briefly and with your reasons.
    can_create: []
    tools: ["team_tools:today"]
  reviewer:
    description: Finds mistakes in a draft.
    system_prompt: List the mistakes in what you are given, or say that there are none.
    can_create: []
"""

_MODEL_TOOLS = '''\
"""The team's tools. A model sees each one's name, docstring and typed parameters."""

import datetime
from pathlib import Path

from jianmu_core import tool


@tool(retry_safe=True)
def today() -> str:
    """Give today's date."""
    return datetime.date.today().isoformat()


@tool(retry_safe=True)
def save_report(text: str) -> str:
    """Save the final report, if the user asked for a file.

    Args:
        text: The whole report, in Markdown.
    """
    Path(__file__).with_name("report.md").write_text(text, encoding="utf-8")
    return "Saved as report.md"
'''


def init(
    folder: Annotated[Path, typer.Argument(help="Where to put the project.")] = Path(),
    model: Annotated[
        str | None, typer.Option(help="Make a team that this model drives, such as openai:NAME.")
    ] = None,
) -> None:
    """Write a small project that runs as it is."""
    if model is None:
        files = {"jianmu.yaml": _PLAIN_YAML, "roles.py": _PLAIN_ROLES}
        task = "Count these words. And these too."
    elif all(model.partition(":")):
        files = {
            "jianmu.yaml": _MODEL_YAML.format(model=json.dumps(model)),
            "team_tools.py": _MODEL_TOOLS,
        }
        task = "Which is older, Oxford University or the Aztec Empire?"
    else:
        raise ConfigError(f"A model is PROVIDER:NAME, such as openai:gpt-5, not {model!r}.")
    if taken := [str(folder / name) for name in files if (folder / name).exists()]:
        raise ConfigError(f"{taken[0]} exists already, so nothing was written.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"The project cannot be written in {folder}: {error.strerror}.") from None
    print(kit.safe(f"Wrote {' and '.join(files)} in {folder}. Try it:"))
    print(kit.safe(f"  {kit.command_line('run', folder, task)}"))
