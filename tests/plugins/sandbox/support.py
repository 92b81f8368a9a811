"""An agent that calls whichever tool it is asked to."""

from jianmu_core import Constraints, JianmuError, role


@role(name="user_of_tools", trigger="message")
async def user_of_tools(profile, state, ctx):
    name, arguments = ctx.message.content
    [tool] = [each for each in ctx.runtime.get_all_tools(ctx.agent_id) if each.name == name]
    try:
        ctx.reply(await ctx.call_tool(tool, arguments))
    except JianmuError as error:
        ctx.reply(f"Error: {error}")


def spawn(team, sandbox, parent=None):
    return team.spawn("user_of_tools", parent_id=parent, constraints=Constraints(sandbox=sandbox))


def sandbox_of(team, agent_id):
    return team.runtime.get_host(agent_id).runner.ctx.sandbox


def tools_of(team, agent_id):
    return {t.name for t in team.runtime.get_all_tools(agent_id) if "sandbox" in t.effect_tags}


async def use(team, agent_id, name, **arguments):
    return (await team.ask([name, arguments], to_agent_id=agent_id)).content
