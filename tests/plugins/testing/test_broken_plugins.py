"""A deliberately broken plugin fails its suite, with a message that names the broken rule."""

import asyncio
import dataclasses
import json

import pytest

from jianmu_core import (
    ModelDelta,
    ModelResponse,
    Node,
    Status,
    hookimpl,
    role,
)
from jianmu_core.stores import Batch
from jianmu_store_memory import MemoryStore
from jianmu_store_sqlite import SqliteStore
from jianmu_testing import (
    BrokenRuleError,
    CheckpointerContract,
    ContextBuilderContract,
    DurableStoreContract,
    EventSinkContract,
    ModelClientContract,
    RoleContract,
    StoreContract,
)

pytest_plugins = ["pytester"]


def breaks(rule):
    return pytest.raises(BrokenRuleError, match=f"^Broken rule: {rule}")


def broken(store, commit):
    """*store*, with `commit(real_commit, batch)` in the place of each owner's commit."""
    own = store.own

    def own_with_the_fault(session_id):
        owned = own(session_id)
        real_commit = owned.commit
        owned.commit = lambda changes: commit(real_commit, changes.drain())
        return owned

    store.own = own_with_the_fault
    return store


def halves(batch):
    writes = list(batch.writes.items())
    middle = (len(writes) + 1) // 2
    first = Batch(batch.cleared, dict(writes[:middle]), batch.wake_at)
    return first, Batch([], dict(writes[middle:]), batch.wake_at)


async def test_a_store_that_loses_one_write():
    commits = []

    def lose_the_seventeenth(commit, batch):
        commits.append(batch)
        return None if len(commits) == 17 else commit(batch)

    with breaks("No write is lost"):
        await StoreContract().test_no_write_is_lost(broken(MemoryStore(), lose_the_seventeenth))


async def test_a_store_that_reorders_commits():
    held = []

    def swap_each_pair(commit, batch):
        held.append(batch)
        if len(held) == 2:
            commit(held.pop())
            commit(held.pop())

    with breaks("Commits apply in the order in which they were made"):
        await StoreContract().test_commits_apply_in_order(broken(MemoryStore(), swap_each_pair))


async def test_a_store_that_scans_in_a_locales_order():
    class LocaleStore(MemoryStore):
        def own(self, session_id):
            owned = super().own(session_id)
            scan = owned.scan
            owned.scan = lambda *a, **k: sorted(scan(*a, **k), key=lambda row: row[0].lower())
            return owned

    with breaks("A scan gives records in the byte order of their keys"):
        await StoreContract().test_a_scan_is_in_key_order(LocaleStore())


async def test_a_store_that_commits_half_a_step():
    store = broken(MemoryStore(), lambda commit, batch: commit(halves(batch)[0]))
    with breaks("A commit is applied whole or not at all") as caught:
        await StoreContract().test_a_commit_is_whole(store)
    assert "saw 20 of 40 records" in str(caught.value)


@pytest.mark.parametrize("test", ["test_a_commit_is_whole", "test_other_threads_see_whole_commits"])
async def test_a_store_that_commits_a_step_in_two_transactions(tmp_path, test):
    async def one_half_after_the_other(commit, batch):
        for half in halves(batch):
            await commit(half)
            await asyncio.sleep(0.002)

    store = broken(SqliteStore(tmp_path / "team.db"), one_half_after_the_other)
    with breaks("A commit is applied whole or not at all"):
        await getattr(DurableStoreContract(), test)(store)
    store.close()


async def test_a_checkpointer_that_truncates_its_file_before_a_save_fails(tmp_path):
    class InPlace:
        def save_checkpoint(self, thread_id, checkpoint):
            with (tmp_path / thread_id).open("w") as file:
                json.dump(checkpoint, file)

        def get_checkpoint(self, thread_id):
            return json.loads((tmp_path / thread_id).read_text())

    with breaks("A checkpoint is saved whole or not at all"):
        await CheckpointerContract().test_a_failed_save_loses_nothing(InPlace())


async def test_a_builder_that_cuts_between_a_call_and_its_result():
    class LastFive:
        def transform(self, messages):
            return messages[-5:]

    with breaks("Each tool call is followed by its result"):
        await ContextBuilderContract().test_calls_keep_their_results(LastFive())


async def test_a_builder_that_edits_the_history():
    class Popper:
        def transform(self, messages):
            del messages[:-5]
            return messages

    with breaks("A builder changes neither the list"):
        await ContextBuilderContract().test_the_history_is_left_alone(Popper())


async def test_a_role_whose_agents_share_a_node():
    class Done(Node):
        def update(self):
            return Status.SUCCESS

    class Shared:
        name = "shared"
        build_tree = staticmethod(lambda profile, root=Done("root"): root)  # noqa: B008

    with breaks("`build_tree` makes new nodes each time"):
        await RoleContract().test_each_tree_is_new(Shared(), {})


async def test_a_role_that_keeps_its_count_outside_its_state():
    seen = []

    @role(trigger="message")
    def counter(profile, state, ctx):
        seen.append(ctx.message)
        ctx.reply(len(seen))

    class Suite(RoleContract):
        async def exercise(self, team, agent_id):
            assert (await team.ask("count", to_agent_id=agent_id, dedupe_key="1")).content == 1

    with breaks("An agent keeps what it knows in its state"):
        await Suite().test_agents_share_nothing(counter, {})


async def test_a_sink_that_raises_for_an_unknown_event():
    class Strict:
        @hookimpl
        def jianmu_event_sinks(self):
            return [self]

        def handle(self, event):
            json.dumps(event.payload)

    with breaks("A sink takes an event of a type that it does not know") as caught:
        await EventSinkContract().test_unknown_events({"plugins": [Strict()]})
    assert "not JSON serializable" in str(caught.value)


async def test_a_sink_that_changes_only_the_events_that_it_knows():
    class Tidy:
        @hookimpl
        def jianmu_event_sinks(self):
            return [self]

        def handle(self, event):
            if event.event_type == "message_sent":
                event.payload.pop("content")

    with breaks("A sink does not change an event"):
        await EventSinkContract().test_events_are_left_alone({"plugins": [Tidy()]})


async def test_a_client_whose_stream_repeats_text():
    @dataclasses.dataclass
    class Stutterer:
        response: ModelResponse

        async def stream(self, request):
            yield ModelDelta(self.response.content[:3])
            yield ModelDelta(self.response.content)
            yield self.response

    with breaks("If a client streams, its deltas add up to the text"):
        await ModelClientContract().test_streaming_agrees(Stutterer)


def test_a_suite_names_the_rule_in_a_users_own_pytest_run(pytester):
    pytester.makepyfile(
        """
        import pytest
        import jianmu_testing
        from jianmu_core import tool

        @tool
        def undocumented() -> int:
            return 1

        class Provider:
            def get_tools(self, profile):
                return [undocumented]

        class TestMine(jianmu_testing.ToolProviderContract):
            @pytest.fixture
            def provider(self):
                return Provider()
        """
    )
    result = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    result.assert_outcomes(passed=2, failed=1, errors=3)
    result.stdout.fnmatch_lines(["*Broken rule: Each tool has a description*"])
    result.stdout.fnmatch_lines(["*TestMine needs a fixture named 'examples'*"])
