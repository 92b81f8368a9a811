"""MkDocs hooks that give mkdocstrings the names which the reference pages list.

A paragraph such as "From `jianmu_core`: `AgentTeam`, `connect`." is all that a page holds in the
repository. On the site, each name is a link, and its entry follows. The build fails if a name in
some module's `__all__` is on no page, or if a page lists a name that is not public.
"""

import json
import logging
import re
from fnmatch import fnmatch
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[2]
LISTING = re.compile(
    r"^(?P<lead>From|Specified in) `(?P<module>[\w.]+)`:(?P<names>(?:\s`\w+`[,.])+)$", re.MULTILINE
)
NAME = re.compile(r"`(\w+)`")
POINTER_TO_THE_SITE = re.compile(r"^The \[built site\].*$", re.MULTILINE)

# A class shows its constructor, its fields, and the members that have a docstring, its own or
# inherited. These are the exceptions. For some classes, no other members than these are shown:
ONLY = {
    "jianmu_core.ReactiveRunner": "__init__ root state ctx run step reset tick",
    "jianmu_model_anthropic.AnthropicClient": "__init__ complete stream close",
    "jianmu_model_openai.OpenAIClient": "__init__ complete stream close",
}
# Shown although they have no docstring.
ALSO = {
    "jianmu_core.AgentTeam": "runtime spawn save_snapshot restore_snapshot defaults",
    "jianmu_core.BudgetExceededError": "agent_id",
    "jianmu_core.Client": "session_id store",
    "jianmu_core.ConfigError": "path",
    "jianmu_core.Explanation": "waits",
    "jianmu_core.Node": "ctx state_manager namespace ports",
    "jianmu_core.RunContext": "agent_id deps constraints sandbox runtime",
    "jianmu_core.RunResult": "agent_id output usage",
    "jianmu_testing.SimulationError": "replay history",
}
# Jianmu's own, and so left out of these classes and their subclasses.
HIDDEN = {
    "jianmu_core.AgentRuntime": "next_work_at times_closed",
    "jianmu_core.AsyncNode": "async_task begin_attempt cancel",
    "jianmu_core.InMemoryEventBus": "broadcast emit_notes",
    "jianmu_core.Node": "tree_* parallel_branch taken_mail rerun_reason",
    "jianmu_core.RunResult": "__init__",
    "jianmu_core.RuntimeEventBus": "broadcast",
    "jianmu_core.StateManager": "publish* committed frozen reset_actions seed",
    "jianmu_core.TeamAccess": "__init__",
    "jianmu_core.TelemetryHub": "broadcast",
    "jianmu_core.WaitMessage": "passed_over pass_has_ended",
    "jianmu_core.config.Project": "__init__",
    "jianmu_react.LLMNode": "conversation branch_suffix catch_up marked read_mail runnable",
    "jianmu_react.ProviderTools": "fits missing_from adjust",
}
# Their many subclasses link to them, instead of repeating their members.
DESCRIBED_ONCE = [
    "jianmu_core.AsyncNode",
    "jianmu_core.Node",
    "jianmu_react.LLMNode",
    "jianmu_testing.StoreContract",
]

logger = logging.getLogger("mkdocs.hooks")


def packages():
    """The import name of the kernel and of each stock plugin."""
    folders = [ROOT, *sorted(ROOT.glob("plugins/*"))]
    return [package.name for folder in folders for package in folder.glob("jianmu*/")]


def with_submodules(module):
    yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from with_submodules(member)


def public_names(module):
    """A module's hooks, or its `__all__`. None if it has neither."""
    hooks = [
        name
        for name, member in module.members.items()
        if not member.is_alias
        and member.is_function
        and any(mark.callable_path.endswith(".hookspec") for mark in member.decorators)
    ]
    if hooks or module.exports is None:
        return hooks or None
    # Another module's `__all__`, added to this one, is checked where it is defined.
    return [name for name in module.exports if isinstance(name, str) and name != "__all__"]


class Reference:
    """The source as mkdocstrings reads it, and the names that the pages list."""

    def __init__(self, handler, pages):
        options = handler.get_options({})
        self._roots = [handler.collect(name, options) for name in packages()]
        self._listed = {
            f"{listing['module']}.{name}": page.name
            for page in pages
            for listing in LISTING.finditer(page.read_text(encoding="utf-8"))
            for name in NAME.findall(listing["names"])
        }
        self._public = {each.path: path for path in self._listed if (each := self.find(path))}

    def find(self, path):
        """The object that a public path stands for, or None."""
        try:
            found = self._roots[0].modules_collection[path]
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError):
            return None

    def problems(self):
        """Each way in which the pages, or the tables above, differ from the source."""
        for path, page in self._listed.items():
            module, _, name = path.rpartition(".")
            if self.find(path) is None:
                yield (
                    f"{page} lists {path}, which is not in the source. "
                    "A lazy name needs an import under `if TYPE_CHECKING:`."
                )
            elif name not in (public_names(self.find(module)) or [name]):
                yield f"{page} lists {path}, which is not in `__all__`."
        for module in (each for root in self._roots for each in with_submodules(root)):
            for name in public_names(module) or ():
                path = f"{module.path}.{name}"
                found = self.find(path)
                if path not in self._listed and not (found and found.path in self._public):
                    yield f"{path} is public. List it on one of the pages in docs/reference/."
        for path in {*ONLY, *ALSO, *HIDDEN, *DESCRIBED_ONCE}:
            if (found := self.find(path)) is None:
                yield f"api_pages.py names {path}, which is not in the source."
                continue
            for name in {**ONLY, **ALSO}.get(path, "").split():
                if name not in found.all_members:
                    yield f"api_pages.py names {path}.{name}, which is not in the source."

    def entry(self, path, *, is_hook):
        """The directive that makes mkdocstrings describe one name."""
        if (found := self.find(path)) is None:
            return ""
        options = {"heading_level": 2, "show_root_full_path": False} if is_hook else {}
        if found.is_class:
            members = self._members(found, path)
            tidy(found, members)
            options["members"] = [name for name in members if not is_rule(name)]
            options["merge_init_into_class"] = "__init__" in members
            options["inherited_members"] = bool(options["members"])
            options["show_bases"] = all(map(self._is_worth_naming, found.bases))
        return f"::: {path}\n    options: {json.dumps(options)}"

    def _members(self, kind, path):
        """The members to show: attributes and then methods, each in the source's order."""
        if path in ONLY:
            return {
                name: kind.all_members[name]
                for name in ONLY[path].split()
                if name in kind.all_members
            }
        members, also, hidden = {}, [], []
        for owner in [*reversed(kind.mro()), kind]:
            public = self._public.get(owner.path)
            also += ALSO.get(public, "").split()
            hidden += HIDDEN.get(public, "").split()
            for name, each in owner.members.items():
                if each.is_alias:
                    continue
                if name in members and name != "__init__":
                    each.docstring = each.docstring or members[name].docstring
                members[name] = each
            if public in DESCRIBED_ONCE and owner is not kind:
                members = {name: each for name, each in members.items() if name == "__init__"}
                also = []
        shown = [
            each
            for name, each in members.items()
            if (name in ("__init__", *also) or is_described(each))
            and not any(fnmatch(name, pattern) for pattern in hidden)
        ]
        return {each.name: each for each in sorted(shown, key=lambda each: each.is_function)}

    def _is_worth_naming(self, base):
        """Whether a base class is public, or belongs to another project."""
        path = base.canonical_path
        found = self.find(path)
        return found.path in self._public if found else not path.startswith("jianmu")


def tidy(kind, members):
    """Give attributes a type in place of a value, and a contract suite its tests as a list."""
    for each in members.values():
        each = each.final_target if each.is_alias else each
        if each.labels == {"instance-attribute"} and "dataclass" not in each.parent.labels:
            each.annotation = each.annotation or assigned_type(each)
            # `spawn = runtime.spawn` says what it is. Other values are the constructor's business.
            if each.annotation or each.docstring or not str(each.value).endswith(f".{each.name}"):
                each.value = None
    if rules := [each.docstring.value for name, each in members.items() if is_rule(name)]:
        items = "".join(f"\n- {' '.join(rule.split())}" for rule in rules)
        kind.docstring.value += f"\n\nIts rules:\n{items}"


def assigned_type(attribute):
    """The type of the argument, or of the new object, that a constructor assigns."""
    value, parameters = attribute.value, attribute.parent.parameters
    if isinstance(value, griffe.ExprName) and value.name in parameters:
        return parameters[value.name].annotation
    if isinstance(value, griffe.ExprCall) and str(value.function)[0].isupper():
        return value.function
    return None


def is_rule(name):
    return name.startswith("test_")


def is_described(member):
    """Whether a member has a docstring, or is a field that no constructor's signature shows."""
    if member.name.startswith("_") or member.name == "model_config":
        return False
    owner = member.parent
    is_field = member.is_attribute and "__init__" not in owner.all_members
    return member.has_docstring or is_field


def on_files(files, config):
    global reference
    handler = config.plugins["mkdocstrings"].get_handler("python")
    reference = Reference(handler, sorted(ROOT.glob("docs/reference/*.md")))
    for problem in reference.problems():
        logger.warning(problem)


def on_page_markdown(markdown, **_):
    def with_entries(listing):
        module, is_hook = listing["module"], listing["lead"] != "From"
        links = NAME.sub(rf"[`\1`][{module}.\1]", listing["names"])
        paths = [f"{module}.{name}" for name in NAME.findall(listing["names"])]
        entries = [reference.entry(path, is_hook=is_hook) for path in paths]
        return "\n\n".join([f"{listing['lead']} `{module}`:{links}", *entries])

    return LISTING.sub(with_entries, POINTER_TO_THE_SITE.sub("", markdown))


def on_post_page(output, **_):
    """Drop the tooltips that would name the internal module in which a type is defined."""
    return re.sub(r'<span title="jianmu[^"]*">', "<span>", output)
