import pytest

from jianmu_core import role
from tests.support.saved import agents_are_saved  # noqa: F401


@pytest.fixture
def across_a_restart(open_team):
    """Runs `await work(state, ctx)` once, and again in a new runtime. Gives both results."""

    async def run(work, *roles, before=(), after=None, **spawning):
        results = []

        @role
        async def job(profile, state, ctx):
            results.append(await work(state, ctx))
            await ctx.effect(abs, 0, needs_approval=True, call_key="gate")

        team = await open_team(job, *roles, **dict(before))
        team.spawn("job", agent_id="j", **spawning)
        await team.wait_idle()
        await team.close()
        team = await open_team(job, *roles, **dict(before if after is None else after))
        await team.runtime.approve((await team.runtime.approvals())[0].id)
        await team.wait("j")
        return results

    return run
