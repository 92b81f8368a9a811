"""Options and extension points do what they say, or are refused by name."""

import pytest

from jianmu.swarm import SwarmRole
from jianmu_core import (
    AgentHost,
    AgentRuntime,
    AgentTeam,
    AsyncNode,
    ConfigError,
    Message,
    PluginError,
    ReactiveRunner,
    SetupError,
    Status,
    hookimpl,
    role,
    tool,
)
from jianmu_testing import ScriptedModel, call
from tests.support.trees import TreeRole, echo, events_of, sink


def test_what_is_not_a_store_is_told_what_it_lacks():
    class Half:
        remote = own = reader = enqueue = sessions = is_owned = close = None

    with pytest.raises(ConfigError, match="This Half lacks sessions_with_work, delete"):
        AgentTeam(store=Half())


@pytest.mark.parametrize("name", ["close_timeout", "store_timeout", "restart_backoff"])
def test_a_duration_cannot_be_none(name):
    with pytest.raises(ConfigError, match=name):
        AgentTeam(**{name: None})


@pytest.mark.parametrize("method", ["run", "step"])
async def test_a_runner_that_overrides_what_is_never_called_is_refused(open_team, method):
    runner = type("Mine", (ReactiveRunner,), {method: lambda self: None})
    with pytest.raises(ConfigError, match=f"Mine overrides {method}.*Override tick"):
        (await open_team(echo, runner_factory=runner)).spawn("echo")


async def test_a_runners_own_tick_is_called(open_team):
    ticked = []

    class Counting(ReactiveRunner):
        def tick(self, frame):
            ticked.append(self.ctx.agent_id)
            return super().tick(frame)

    team = await open_team(echo, runner_factory=Counting)
    await team.ask(1, to_agent_id=team.spawn("echo", agent_id="e"))
    assert ticked == ["e"]


async def test_running_a_job_releases_only_its_own_held_agents(open_team):
    attempts = []

    @role
    def stuck(profile, state, ctx):
        attempts.append(profile.id)
        raise SetupError("not yet")

    team = await open_team(stuck, role("fine")(lambda *_: None))
    for agent_id in "aba":
        with pytest.raises(SetupError):
            await team.run("stuck", agent_id=agent_id)
    await team.run("fine")
    assert attempts == ["a", "b", "a"]


async def test_a_new_version_of_a_function_role_holds_its_runs(open_team):
    async def job(profile, state, ctx):
        await ctx.effect(abs, 1, needs_approval=True)

    team = await open_team(role(version=1)(job))
    team.spawn("job", agent_id="j")
    await team.wait_idle()
    await team.close()
    team = await open_team(role(version=2)(job))
    assert team.runtime.get_host("j").status == "held"
    assert "the version of role 'job' changed from 1 to 2" in await team.explain()


async def test_a_teams_defaults_can_be_changed():
    class Provider:
        def get_tools(self, profile):
            return [tool(name="ping")(lambda: "pong")]

    async with AgentTeam([SwarmRole("a")], default_model_client=ScriptedModel()) as team:
        team.defaults.model_client = ScriptedModel(call("ping"), "from the new model")
        team.defaults.tool_providers.append(Provider())
        result = await team.run("a", "go")
    assert result.output == "from the new model"
    assert [each.content for each in result.state["messages"] if each.role == "tool"] == ["pong"]


class Signing:
    def __init__(self, signature):
        self.signature = signature

    def transform(self, messages):
        return [Message(self.signature)]


@pytest.mark.parametrize("first", [None, Signing("old"), "dedupe"])
async def test_a_new_default_context_builder_replaces_the_constructors(first):
    @role
    async def assembler(profile, state, ctx):
        return {"output": (await ctx.prompt_runtime.assemble(["go"]))[-1].content}

    model = ScriptedModel("done")
    async with AgentTeam(
        [SwarmRole("a", model_client=model), assembler], context_builder=first
    ) as team:
        team.defaults.context_builder = Signing("new")
        await team.run("a", "go")
        assert model.requests[0].messages[-1].content == "new"
        assert (await team.run("assembler")).output == "new"


async def test_defaults_take_the_names_that_the_constructor_takes():
    class Models:
        @hookimpl
        def jianmu_model_clients(self):
            return {"saying": ScriptedModel}

    async with AgentTeam([SwarmRole("a")], plugins=[Models()]) as team:
        team.defaults.model_client = "saying:hello"
        team.defaults.context_builder = "dedupe"
        team.defaults.tool_providers = ()
        with pytest.raises(ConfigError, match="Did you mean 'dedupe'"):
            team.defaults.context_builder = "dedup"
        with pytest.raises(ConfigError, match="model provider"):
            team.defaults.model_client = "nobody:hello"
        assert (await team.run("a", "go")).output == "hello"


async def test_an_agent_held_for_want_of_a_model_goes_on_with_a_new_default():
    async with AgentTeam([SwarmRole("a")]) as team:
        with pytest.raises(SetupError, match="has no model"):
            await team.run("a", "go", agent_id="held")
        team.defaults.model_client = ScriptedModel("at last")
        await team.resume("held")
        assert (await team.wait("held")).output == "at last"


async def test_a_context_builder_may_rewrite_a_plain_agents_newest_message(open_team):
    class Redact:
        def transform(self, messages):
            return [Message(each.content.replace("secret", "*")) for each in messages]

    team = await open_team(sink, context_builder=Redact())
    team.spawn("sink", agent_id="s")
    for number in "12":
        await team.send("secret" + number, to_agent_id="s")
    await team.wait_idle()
    assert [each.content for each in await team.history("s")] == ["*1", "*2"]


async def test_a_host_shows_no_internals_and_cannot_be_written_to(open_team):
    team = await open_team(sink)
    host = team.runtime.get_host(team.spawn("sink"))
    assert host == team.runtime.get_host(host.id) and not hasattr(host, "mailbox")
    assert isinstance(host, AgentHost)
    with pytest.raises(AttributeError):
        host.paused = True


async def test_a_node_that_overrides_has_pending_work_is_still_polled(open_team):
    tries = []

    class Poll(AsyncNode):
        def has_pending_work(self):
            return len(tries) < 3

        async def update_async(self):
            tries.append(1)
            return Status.RUNNING if len(tries) < 3 else Status.SUCCESS

    await (await open_team(TreeRole("poll", Poll))).run("poll")
    assert len(tries) == 3


async def test_model_and_tool_calls_make_trace_events():
    traced = []
    async with AgentTeam([SwarmRole("a", None, "", ScriptedModel(call("self"), "ok"))]) as team:
        stop = team.runtime.subscribe_observability(traced.append, False, trace_events=True)
        await team.run("a", "go")
        stop()
    assert [e.event_type for e in traced] == ["model.completed", "tool.finished", "model.completed"]


def test_the_team_tools_come_before_other_plugins():
    providers = AgentRuntime(mcp={"s": {"command": ["true"]}}).tool_providers
    assert type(providers[0]).__name__ == "SwarmToolProvider"


def answering(name, **order):
    class Plugin:
        @hookimpl(**order)
        def jianmu_prompt_runtime(self, config):
            return config.get("answer", name)

    return Plugin()


async def prompt_runtime_with(plugins, **options):
    seer = role("seer")(lambda profile, state, ctx: {"output": ctx.prompt_runtime})
    async with AgentTeam([seer], plugins=plugins, disabled_plugins=["react"], **options) as team:
        return (await team.run("seer")).output


@pytest.mark.parametrize(
    ("a", "b", "winner"),
    [({}, {}, "a"), ({"trylast": True}, {}, "b"), ({}, {"tryfirst": True}, "b")],
)
async def test_plugins_are_called_in_pluggys_order(a, b, winner):
    assert await prompt_runtime_with({"a": answering("a", **a), "b": answering("b", **b)}) == winner


async def test_a_wrapper_sees_the_first_answer_and_each_plugin_its_own_configuration():
    class Joining:
        @hookimpl(wrapper=True)
        def jianmu_prompt_runtime(self, config):
            return (yield) + config["ending"]

    plugins = {"a": answering("a"), "joining": Joining(), "b": answering("b")}
    config = {"a": {"answer": "A"}, "joining": {"ending": "+"}}
    assert await prompt_runtime_with(plugins, plugin_config=config) == "A+"
    with pytest.raises(PluginError, match=r"'joining'.*KeyError"):
        await prompt_runtime_with(plugins)


async def test_saving_to_a_thread_needs_a_checkpointer(open_team, tmp_path):
    team = await open_team(project_dir=tmp_path)
    with pytest.raises(ConfigError, match="no checkpointer to save thread 'daily'"):
        await team.save_snapshot("daily")


async def test_a_team_takes_its_checkpointer_from_the_project_file(open_team, tmp_path):
    (tmp_path / "jianmu.yaml").write_text("checkpoint: {use: 'file:kept', thread_id: T}\n")
    team = await open_team(sink, project_dir=tmp_path)
    team.spawn("sink", agent_id="kept")
    await team.save_snapshot()
    team.spawn("sink", agent_id="later")
    await team.restore_snapshot("T")
    assert [event.agent_id for event in events_of(team, "agent_killed")] == ["later"]
    assert len(await team.agents()) == 1 and list(tmp_path.glob("kept/*/*.json"))


async def test_restoring_reads_the_fields_of_each_host(open_team):
    team = await open_team(sink)
    child = team.spawn("sink", parent_id=team.spawn("sink", agent_id="parent"), mode="attached")
    await team.pause(child)
    snapshot = await team.save_snapshot()
    snapshot["hosts"][1].update(paused=False, attached_to=None, auto_mode=False)
    await team.restore_snapshot(snapshot)
    await team.kill("parent")
    host = team.runtime.get_host(child)
    assert (host.paused, host.attached_to, host.auto_mode) == (False, None, False)
    assert type(host.profile)(**snapshot["hosts"][1]["profile"]) == host.profile
