"""The rules of the kernel's structure that import-linter's contracts do not hold."""

import ast
import importlib
from collections import Counter
from types import SimpleNamespace

import grimp
import pytest

from jianmu_core import AgentProfile, StateManager
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.tree.replay.call import Call
from tests.support import ROOT

KERNEL = ROOT / "jianmu_core"
MODULES = sorted(KERNEL.rglob("*.py"))
EDGE = ("cli", "config", "providers", "worker.py")
PUBLIC = ("jianmu_core", "jianmu_core.config", "jianmu_core.stores", "jianmu_core.worker")


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def test_no_folder_has_more_than_twenty_modules():
    assert Counter(path.parent for path in MODULES).most_common(1)[0][1] <= 20


def test_no_cycle_of_imports_has_more_than_three_modules_or_leaves_its_room():
    """Imports under `TYPE_CHECKING` and inside functions count."""
    graph = grimp.build_graph("jianmu_core", cache_dir=None)
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    for module, others in reached.items():
        cycle = {module, *(other for other in others if module in reached[other])}
        rooms = {tuple(each.split(".")[: 3 if ".runtime." in each else 2]) for each in cycle}
        assert len(cycle) <= 3 and len(rooms) == 1, cycle


def test_the_edge_uses_only_public_names():
    public = {name for module in PUBLIC for name in importlib.import_module(module).__all__}
    for path in MODULES:
        room = path.relative_to(KERNEL).parts[0]
        for node in ast.walk(parsed(path)) if room in EDGE else ():
            module = node.module if isinstance(node, ast.ImportFrom) else ""
            if module.startswith("jianmu_core") and not module.startswith(f"jianmu_core.{room}"):
                assert {each.name for each in node.names} <= public, path


def fields_of(kind):
    (definition,) = (
        node
        for node in parsed(ROOT / (kind.__module__.replace(".", "/") + ".py")).body
        if getattr(node, "name", "") == kind.__name__
    )
    own = {node.attr for node in writes_in(definition) if ast.unparse(node.value) == "self"}
    return own | set(getattr(kind, "__annotations__", ()))


def writes_in(tree):
    """The attributes that are assigned or deleted, or whose items are."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield target


# Other objects have fields of the same names. A receiver that is not listed counts as a violation.
NEITHER = {
    "self",
    "message",
    "notice",
    "reply",
    "frame",
    "attempt",
    "state",
    "profile",
    "self.state",
    "self.ctx",
    "job",
}


OWNERS = ("Agent", "Call")


def outside_writes(source, fields):
    writes = (node for node in writes_in(source) if node.attr in fields)
    return [ast.unparse(node) for node in writes if ast.unparse(node.value) not in NEITHER]


@pytest.mark.parametrize("kind", [Agent, Call])
def test_only_its_own_methods_write_the_fields_of(kind):
    fields = fields_of(kind)
    for path in (each for each in MODULES if each.relative_to(KERNEL).parts[0] not in EDGE):
        module = parsed(path)
        module.body = [node for node in module.body if getattr(node, "name", "") not in OWNERS]
        assert outside_writes(module, fields) == [], path


@pytest.mark.parametrize(
    ("kind", "code"),
    [(Agent, "frame.agent.paused = True"), (Agent, "a.owed[1] = 2"), (Call, "call.state += 'x'")],
)
def test_that_check_sees_a_write(kind, code):
    assert outside_writes(ast.parse(code), fields_of(kind))


SAVED_IN_A_FORM_OF_ITS_OWN = {
    *("id", "profile", "number", "groups", "topics", "state", "mailbox", "runner", "frozen"),
    *("ended", "error", "outcome", "usage", "owed", "parked_at", "waits_for_room"),
}
NOT_SAVED = {
    *("__weakref__", "_stored_wake", "_unsaved", "is_stored", "surroundings", "role", "trigger"),
    *("anonymous", "asking", "gated", "poll_delay", "unpriced"),
}


def test_each_field_of_an_agent_is_saved_or_known_not_to_be():
    plain = set(saving.PLAIN_FIELDS.values())
    assert set(Agent.__slots__) == plain | SAVED_IN_A_FORM_OF_ITS_OWN | NOT_SAVED
    new = Agent(SimpleNamespace(auto_start=False), AgentProfile("a", "role"), 0, StateManager())
    assert [name for name in plain if getattr(new, name)] == []
