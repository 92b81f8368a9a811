"""Writes the parts of the docs that come from the source. Without `--write`, only checks them.

These are the hook and API references, and each code block that follows `<!-- source: PATH -->`.
"""

import argparse
import contextlib
import re
import subprocess
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[2]
NOTICE = "<!-- Generated from the source by `nox -s docs -- --write`. -->"
API_MODULES = [
    "jianmu_core",
    "jianmu_core.config",
    "jianmu_core.stores",
    "jianmu_core.providers",
    "jianmu_core.cli.kit",
    "jianmu.swarm",
    "jianmu_react",
    "jianmu_store_memory",
    "jianmu_store_sqlite",
    "jianmu_store_postgres",
    "jianmu_checkpoint_file",
    "jianmu_model_openai",
    "jianmu_model_anthropic",
    "jianmu_mcp",
    "jianmu_otel",
    "jianmu_sandbox",
    "jianmu_testing",
]
# Classes whose other members are for the kernel's own parts.
PUBLIC_PART = {
    "AgentHost": [
        "id",
        "profile",
        "role",
        "state",
        "status",
        "runner",
        "task",
        "groups",
        "topics",
        "paused",
        "auto_mode",
        "attached_to",
    ],
    "ReactiveRunner": ["__init__", "root", "state", "ctx", "run", "step", "reset"],
}
QUOTED_SOURCE = re.compile(r"(<!-- source: (\S+) -->\n+```\w+\n).*?^```$", re.DOTALL | re.MULTILINE)


def prose(item):
    """A docstring as Markdown, with its `Args:` as a list."""
    parts = []
    for section in item.docstring.parse("google", warnings=False) if item.docstring else ():
        if isinstance(section.value, str):
            parts.append(section.value)
        else:
            entries = (f"- `{each.name}`: {one_line(each.description)}" for each in section.value)
            parts.append("\n".join(entries))
    return "\n\n".join(parts)


def one_line(text):
    return " ".join(text.split())


def signature(function, name):
    words = []
    for parameter in function.parameters:
        kind = parameter.kind.name
        if parameter.name in ("self", "cls"):
            continue
        if kind == "keyword_only" and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and not stars else ""
        words.append(f"{stars}{parameter.name}{annotation}{default}")
    returns = f" -> {function.returns}" if function.returns and name != "__init__" else ""
    keyword = "async def" if "async" in function.labels else "def"
    marks = "".join(
        f"@{each}\n" for each in ("classmethod", "staticmethod") if each in function.labels
    )
    return f"```py\n{marks}{keyword} {name}({', '.join(words)}){returns}: ...\n```"


def attribute_table(attributes):
    rows = ["| Attribute | Type | Default | Meaning |", "|---|---|---|---|"]
    for each in attributes:
        default = each.value if each.labels - {"instance-attribute"} or is_data(each.parent) else ""
        code = [f"`{text}`" if text else "" for text in (each.name, each.annotation, default)]
        cells = [*code, one_line(prose(each))]
        rows.append(f"| {' | '.join(cell.replace(' | ', ' or ') for cell in cells)} |")
    return "\n".join(rows)


def is_data(kind):
    return "dataclass" in kind.labels


def resolved(item):
    """What an import stands for. One from another project stays an alias."""
    with contextlib.suppress(griffe.AliasResolutionError):
        return item.final_target if item.is_alias else item
    return item


def exports(module):
    """A module's public names, each with the object that it stands for."""
    own = (name for name, each in module.members.items() if not each.is_alias and name[0] != "_")
    for name in module.exports or own:
        target = resolved(module[str(name)])
        # `Other = Thing` is another name, not another thing.
        if (
            not target.is_alias
            and target.is_attribute
            and isinstance(target.value, griffe.ExprName)
        ):
            with contextlib.suppress(KeyError):
                target = module.modules_collection[target.value.canonical_path]
        yield str(name), resolved(target)


def class_parts(kind, name, exported):
    """A class, with what it inherits from bases that have no entry of their own."""
    members = {}
    for owner in [*reversed(kind.mro()), kind]:
        if owner is kind or owner.path not in exported:
            members |= {key: each for key, each in owner.members.items() if not each.is_alias}
    if name in PUBLIC_PART:
        members = {each: members[each] for each in PUBLIC_PART[name] if each in members}
    if bases := [base.name for base in kind.resolved_bases if base.path in exported]:
        yield f"A kind of {' and '.join(f'`{base}`' for base in bases)}."
    if "__init__" in members and not is_data(kind):
        yield signature(members["__init__"], "__init__")
    public = [each for key, each in members.items() if not key.startswith("_")]
    attributes = [
        each
        for each in public
        if each.is_attribute
        and (
            each.docstring
            or is_data(kind)
            or name in PUBLIC_PART
            or "class-attribute" in each.labels
        )
    ]
    if attributes:
        yield attribute_table(attributes)
    methods = [each for each in public if each.is_function and each.docstring]
    if rules := [each for each in methods if each.name.startswith("test_")]:
        yield "Its rules:\n\n" + "\n".join(f"- {one_line(prose(each))}" for each in rules)
    for method in methods:
        if method not in rules:
            yield f"#### `{name}.{method.name}`"
            yield from (signature(method, method.name), prose(method))


def api_parts(modules):
    yield from ("# API reference", NOTICE)
    yield "Each name is listed under the module from which it is imported."
    exported = {target.path for module in modules for _, target in exports(module)}
    described = {}
    for module in modules:
        yield from (f"## `{module.path}`", prose(module))
        from_elsewhere = []
        # An object's own name comes before any other name for it.
        for name, target in sorted(exports(module), key=lambda pair: pair[0] != pair[1].name):
            if described.get(target.path) == name:
                from_elsewhere.append(f"`{name}`")
                continue
            yield f"### `{name}`"
            if target.path in described:
                yield f"Another name for `{described[target.path]}`."
                continue
            described[target.path] = name
            if target.is_alias:
                yield f"The same as `{target.target_path}`."
                continue
            if target.is_function:
                yield signature(target, name)
            elif target.is_attribute and target.value is not None:
                yield f"```py\n{name} = {target.value}\n```"
            yield prose(target)
            if target.is_class:
                yield from class_parts(target, name, exported)
        if from_elsewhere:
            yield f"### Also in `{module.path}`\n\n{', '.join(from_elsewhere)}."


def hook_parts(module):
    yield from ("# Hook reference", NOTICE, prose(module).partition("\n\n")[2])
    yield "[Writing a plugin](../plugins.md) builds one, and the [API](api.md) has the types."
    for name, hook in module.functions.items():
        yield from (f"## `{name}`", signature(hook, name), prose(hook))


def page(parts):
    """Join the parts of a page, and let ruff wrap the signatures."""
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "page.md"]
    text = "\n\n".join(filter(None, parts)) + "\n"
    return subprocess.check_output(command, input=text, encoding="utf-8", cwd=ROOT)


def generated_pages():
    """What each page should hold now. The source is read, and never imported."""
    loader = griffe.GriffeLoader(
        search_paths=[ROOT, *sorted(ROOT.glob("plugins/*"))], allow_inspection=False
    )
    for package in dict.fromkeys(name.partition(".")[0] for name in API_MODULES):
        loader.load(package, try_relative_path=False)
    modules = loader.modules_collection
    yield ROOT / "docs/reference/hooks.md", page(hook_parts(modules["jianmu_core.hookspecs"]))
    yield ROOT / "docs/reference/api.md", page(api_parts([modules[name] for name in API_MODULES]))

    def quoted(block):
        return f"{block[1]}{(ROOT / block[2]).read_text(encoding='utf-8')}```"

    for path in sorted(ROOT.glob("docs/*.md")):
        yield path, QUOTED_SOURCE.sub(quoted, path.read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write, stale = parser.parse_args().write, []
    for path, text in generated_pages():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            stale.append(str(path.relative_to(ROOT)))
            if write:
                path.write_text(text, encoding="utf-8")
    if stale and not write:
        sys.exit(f"Out of date: {', '.join(stale)}. Run: nox -s docs -- --write")


if __name__ == "__main__":
    main()
