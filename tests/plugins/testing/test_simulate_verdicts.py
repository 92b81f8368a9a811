"""`simulate` passes only what it has really tried, and blames a seed only for a real failure."""

import pytest

from jianmu_core import AgentTeam, ConfigError, JianmuError, role
from jianmu_testing import SimulationError, simulate


def charge(charges):
    charges.append(30)
    assert len(charges) != 2, "charged twice"


@role
def plain(profile, state, ctx):
    charge(ctx.deps)


@role
async def forgiving(profile, state, ctx):
    try:
        await ctx.effect(charge, ctx.deps, retry_safe=True)
    except Exception:
        return


async def checkout(team, charges):
    await team.run("cashier", agent_id="order")


@pytest.mark.parametrize(("cashier", "place"), [(plain, "plain"), (forgiving, "charge")])
def test_an_assert_in_an_agent_fails_the_trial_though_the_team_gets_over_it(cashier, place):
    with pytest.raises(SimulationError, match=f"in '{place}' of agent 'order'. charged twice"):
        simulate(checkout, {"cashier": cashier}, world=list)


def test_a_team_that_drops_the_simulations_options_does_not_pass_untried():
    def make_team(deps, **dropped):
        return AgentTeam({"cashier": plain}, deps=deps)

    with pytest.raises(ConfigError, match="must pass on every option"):
        simulate(checkout, make_team, world=list)


def test_a_team_that_cannot_open_raises_its_own_error():
    with pytest.raises(JianmuError, match="No option named 'seed'"):
        simulate(checkout, {"cashier": plain}, world=list, seed=3)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_seed_is_replayed_by_its_number(seed):
    assert simulate(checkout, {"cashier": plain}, world=list, replay=seed).trials == 1
