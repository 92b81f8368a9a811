"""Studio's page, in real Chromium, beside a live team."""

import asyncio
import json
import subprocess

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from py_trees.composites import Sequence

from contrib.benchmarks import operating
from jianmu_core import (
    AgentTeam,
    BudgetSpec,
    Message,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    Usage,
    WaitForever,
    WaitMessage,
    open_store,
    role,
    tool,
)
from jianmu_studio import serve
from tests.support import JIANMU, program, until
from tests.support.operating import on_both_stores, url  # noqa: F401

# One browser serves every test, so they share its event loop.
pytestmark = pytest.mark.asyncio(loop_scope="module")
in_module_loop = pytest_asyncio.fixture(loop_scope="module")
expect.set_options(timeout=30_000)

MARKUP = '<img src=x onerror="window.owned=1"><script>window.owned=1</script><b>bold</b>'


class World:
    """What the agents can reach: a model that stops in mid-sentence, and a ledger."""

    def __init__(self):
        self.go_on, self.paid, self.broken = asyncio.Event(), [], True

    async def stream(self, request):
        yield ModelDelta("Let me ")
        await self.go_on.wait()
        yield ModelResponse("Let me think.", usage=Usage(200, 50))

    async def complete(self, request):
        raise AssertionError("it streams")


@tool(needs_approval=True)
def pay(ctx, amount: int | str) -> str:
    """Pay."""
    ctx.deps.paid.append(amount)
    return "receipt 7"


@role
async def payer(profile, state, ctx):
    return {"output": await ctx.call_tool(pay, {"amount": profile.task})}


@role(trigger="message")
async def thinker(profile, state, ctx):
    answer = await ctx.call_model(ModelRequest([Message("?")]), ctx.deps)
    ctx.send(answer.content, to_agent_id=ctx.spawn("listener", agent_id="child"))


@role(trigger="message")
def fragile(profile, state, ctx):
    if ctx.deps.broken:
        raise ValueError(ctx.message.content)
    state.append("heard", ctx.message.content)


class Listener:
    name = "listener"

    def build_tree(self, profile):
        return Sequence("watch", memory=True, children=[WaitMessage("listen"), WaitForever("rest")])


@pytest_asyncio.fixture(loop_scope="module", scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(
            executable_path=program("chromium"), args=operating.CHROMIUM_FLAGS
        )


@in_module_loop
async def page(browser):
    """A page that must end with no script error, no breach of policy and no foreign request."""
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    yield page
    await page.close()
    assert faults == []


@pytest.fixture
def world():
    return World()


@in_module_loop
async def team(url, world):  # noqa: F811
    roles = [payer, thinker, fragile, Listener()]
    async with AgentTeam(roles=roles, store=url, deps=world, restart_backoff=0.001) as team:
        yield team
        world.go_on.set()


@in_module_loop
async def link(url, team):  # noqa: F811
    store = open_store(url)
    async with serve(store) as link:
        yield link
    store.close()


def state_of(team, agent_id, key):
    return team.runtime.get_host(agent_id).state.get(key)


async def test_a_live_team_is_seen_as_it_streams_spends_spawns_and_moves(page, team, link, world):
    await page.goto(link)
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    team.spawn("thinker", agent_id="lead", constraints=BudgetSpec(max_tokens=1000))
    await expect(page.locator("#liveness")).to_have_text("Live")

    await page.get_by_label("Message lead").fill("你好")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".speech.mine .text")).to_have_text("你好")
    await expect(page.locator(".streaming .text")).to_have_text("Let me")
    await expect(page.locator(".box.agent")).to_contain_text("thinking")

    world.go_on.set()
    await expect(page.locator(".speech .text")).to_have_text(["你好", "Let me think."])
    await expect(page.locator(".box.agent b")).to_have_text(["lead", "child"])
    await expect(page.locator(".count")).to_have_text(["1", "1"])
    await expect(page.locator(".meter")).to_contain_text("250 / 1,000")
    await expect(page.locator(".track .mark.model")).to_have_count(1)

    await page.locator(".box.agent", has_text="child").click()
    await expect(page.locator(".node[aria-current]")).to_contain_text("rest")
    await expect(page.locator(".node.SUCCESS")).to_contain_text("listen")
    await page.reload()
    await page.get_by_role("button", name="Pause").click()
    await until(lambda: team.runtime.get_host("child").status == "paused")
    page.on("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Kill").click()
    await expect(page.locator(".box.agent b")).to_have_text(["lead"])

    await team.close()
    await expect(page.locator("header")).to_contain_text("jianmu resume")


@on_both_stores
async def test_an_approved_call_runs_once_with_the_arguments_shown(page, team, link, world):
    amount = 2**60 + 1
    team.spawn("payer", amount, agent_id="first")
    team.spawn("payer", 5, agent_id="second")
    await team.wait_idle()
    await page.goto(link)
    await page.get_by_role("button", name="Approvals").click()
    await expect(page.locator(".card pre").first).to_have_text(f'{{"amount": {amount}}}')
    await page.get_by_role("button", name="Approve").first.dblclick()
    await expect(page.locator(".card")).to_have_count(1)

    await page.get_by_role("button", name="Resolve…").click()
    await page.get_by_label("What the call returns").fill('{"by": "hand"')
    await page.locator(".card").get_by_label("JSON").check()
    await page.get_by_role("button", name="Resolve", exact=True).click()
    await expect(page.get_by_role("status")).to_contain_text("not JSON")
    await page.get_by_label("What the call returns").fill('{"by": "hand"}')
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Nothing to approve")).to_be_visible()

    await team.wait_idle()
    assert (world.paid, state_of(team, "second", "output")) == ([amount], {"by": "hand"})
    await page.get_by_role("button", name="Conversation").click()
    await page.locator(".call summary").click()
    await expect(page.get_by_text("receipt 7")).to_be_visible()


async def test_a_dead_letter_is_redelivered_by_keyboard_alone(page, team, link, world):
    team.spawn("fragile", agent_id="porter")
    await team.send("parcel", to_agent_id="porter")
    await page.goto(link)
    await expect(page.get_by_role("button", name="Dead letters")).to_contain_text("1")
    await page.keyboard.press("d")
    await expect(page.locator(".card")).to_contain_text("raised ValueError: parcel")
    world.broken = False
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("No dead letters")).to_be_visible()

    await page.keyboard.type("/port\n")
    await expect(page.locator(".detail h2")).to_have_text("porter")
    await page.keyboard.type("mand a card\n")
    await until(lambda: state_of(team, "porter", "heard") == ["parcel", "and a card"])


async def test_markup_from_agents_stays_text(page, team, link):
    team.spawn("fragile", MARKUP, agent_id=MARKUP, topics=[MARKUP])
    team.spawn("payer", MARKUP)
    await team.send(MARKUP + "\u202e\x1b", topic=MARKUP)
    await team.wait_idle()
    await page.goto(link)
    await expect(page.locator(".speech .text")).to_have_text(MARKUP + r"\u202e\x1b")
    await expect(page.locator(".card pre")).to_contain_text(json.dumps(MARKUP))
    await page.locator(".box.agent", has_text=MARKUP).click()
    await expect(page.locator(".detail .text")).to_have_text(MARKUP)
    await page.keyboard.press("d")
    await expect(page.locator(".card pre")).to_contain_text(MARKUP)
    assert await page.locator("main img, main script, main b b").count() == 0
    assert await page.evaluate("window.owned") is None


async def test_a_large_team_is_pooled_and_its_conversation_is_paged(page, url):  # noqa: F811
    async with operating.new_team(url) as team:
        await operating.fill(team, 1000, 2000)
        async with serve(team.runtime.store) as link:
            await page.goto(link)
            await expect(page.locator(".cells i")).to_have_count(995)
            await expect(page.locator(".box")).to_have_count(9)
            await expect(page.locator(".figures")).to_contain_text("2,000 messages")
            await expect(page.locator(".speech")).to_have_count(60)
            await page.get_by_role("button", name="Show earlier").click()
            await expect(page.locator(".speech")).to_have_count(120)
            await page.locator(".cells i").last.click()
            await expect(page.locator(".detail h2")).to_have_text("worker-991")
            await page.set_viewport_size({"width": 360, "height": 700})
            assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_the_command_prints_a_link_and_without_its_token_nothing_is_served(page, team, url):  # noqa: F811
    team.spawn("listener", agent_id="secret-agent")
    server = await asyncio.create_subprocess_exec(
        JIANMU, "studio", "--store", url, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        link = (await server.stdout.readline()).decode().strip()
        root = link.rsplit("/", 2)[0]
        for path in ("/", "/api/team?session=default", "/guess/api/team?session=default"):
            assert (await page.goto(root + path)).status == 403
            assert "secret-agent" not in await page.content()
        await page.goto(link)
        await expect(page.locator(".box.agent")).to_contain_text("secret-agent")
    finally:
        server.terminate()
        _, errors = await server.communicate()
    assert b"Traceback" not in errors
    await expect(page.get_by_role("alert")).to_contain_text("not answering")


async def test_enter_in_an_input_method_does_not_leave_the_filter(page, team, link):
    team.spawn("listener", agent_id="老板")
    await team.runtime.flush()
    await page.goto(link)
    box = page.get_by_label("Filter agents")
    await box.fill("老")
    await box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    await expect(box).to_be_focused()
    await box.press("Enter")
    await expect(box).not_to_be_focused()
