"""A project: `jianmu.yaml`, and the Python files beside it."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jianmu_core.config.settings import ProjectConfig, RoleConfig, check_section
from jianmu_core.config.yaml_file import KeyPath, YamlFile
from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.profiles import BudgetSpec, Constraints
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.plugins import Plugins
from jianmu_core.extensions.roles import checked_role

_KEYS_OF_PYTHON_ROLES = ("use", "description", "budget", "sandbox")

_project_modules: dict[str, Path] = {}
"""The project from which each module came, since two projects may both have a `roles.py`."""


class Project:
    """A loaded `jianmu.yaml`. Relative paths in it are relative to `dir`."""

    FILE_NAME = "jianmu.yaml"

    def __init__(self, file: YamlFile, model: str | None = None) -> None:
        self._file = file
        self._model = model
        self.dir = file.path.resolve().parent
        if not isinstance(file.data, dict):
            raise ConfigError(f"{file.path} must be a mapping, with keys such as entry and roles.")

    @classmethod
    def load(cls, path: str | os.PathLike[str] = ".", model: str | None = None) -> Project:
        """Read the file at *path*, or in that folder. *model* replaces the file's default model."""
        # Unlike those of `Path`, these tests do not raise for a name that is too long.
        file = Path(path) / cls.FILE_NAME if os.path.isdir(path) else Path(path)  # noqa: PTH112
        if not os.path.isfile(file):  # noqa: PTH113
            raise ConfigError(f"There is no {file}. `jianmu init` makes a project.")
        return cls(YamlFile(file), model)

    @contextlib.contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Give a `ConfigError` from the block the line of its own path, or else of *path*."""
        try:
            yield
        except ConfigError as error:
            if str(error).startswith(str(self._file.path)) or not (error.path or path):
                raise
            raise self._file.error(error.path or path, str(error)) from error.__cause__

    @functools.cached_property
    def config(self) -> ProjectConfig:
        """The file's contents, checked, with the environment filled in."""
        data = {key: value for key, value in self._file.data.items() if value is not None}
        if self._model is not None:
            given = data.get("model")
            data["model"] = {**(given if isinstance(given, dict) else {}), "use": self._model}
        with self.at():
            return check_section(ProjectConfig, self._file.expanded(data))

    @property
    def store_url(self) -> str | None:
        """The file's `store`. Reading only this needs none of the project's other variables."""
        url = self._file.expanded(self._file.data.get("store"), ("store",))
        return self._anchored(str(url)) if url else None

    @property
    def checkpoint(self) -> tuple[dict[str, Any] | None, str | None]:
        """The file's checkpointer and thread. Like `store_url`, it reads nothing else."""
        if (given := self._file.data.get("checkpoint")) is None:
            return None, None
        with self.at():
            section = check_section(ProjectConfig, self._file.expanded({"checkpoint": given}))
        assert section.checkpoint is not None
        chosen = section.checkpoint.model_dump(exclude_none=True)
        thread_id = chosen.pop("thread_id", None)
        return chosen | {"use": self._anchored(chosen["use"])}, thread_id

    def _anchored(self, url: str) -> str:
        for prefix in ("sqlite:///", "file:"):
            path = url.removeprefix(prefix)
            if path not in (url, ":memory:") and not path.startswith("/"):
                return prefix + str(self.dir / Path(path).expanduser())
        return url

    def options(self, **overrides: Any) -> dict[str, Any]:
        """The keyword arguments of `AgentTeam` that the file stands for, with *overrides*."""
        config = self.config
        options: dict[str, Any] = {
            "project_dir": self.dir,
            "store": self.store_url,
            "mcp": config.mcp,
            "default_model_client": config.model and config.model.model_dump(),
            "context_builder": config.context_builder and config.context_builder.model_dump(),
            "disabled_plugins": [name for name, each in config.plugins.items() if each is False],
            "plugin_config": {
                name: each if isinstance(each, dict) else {}
                for name, each in config.plugins.items()
                if each is not False
            },
            **self._limits(),
        }
        if config.checkpoint is not None:
            options["checkpointer"], options["checkpoint_thread_id"] = self.checkpoint
        if config.deps is not None and "deps" not in overrides:
            with self.at("deps"):
                options["deps"] = self.load_object(config.deps)
        options.update(overrides)
        with self.at("plugins"):
            plugins = Plugins(
                options.get("plugins", ()), options["plugin_config"], options["disabled_plugins"]
            )
        roles = {name: self._role(name, each, plugins) for name, each in config.roles.items()}
        options["roles"] = roles | dict(overrides.get("roles") or {})
        self._check_names([*options["roles"], *(r.name for r in plugins.collect("jianmu_roles"))])
        return options

    def _limits(self) -> dict[str, Any]:
        limits = {}
        for name, value in self.config.runtime.items():
            with self.at("runtime", name):
                if name not in RuntimeOptions.PLAIN:
                    raise unknown_name("runtime option", name, RuntimeOptions.PLAIN)
                limits[name] = _number(value)
                RuntimeOptions.of({name: limits[name]})
        return limits

    def _check_names(self, known: list[str]) -> None:
        named: list[tuple[KeyPath, str | None]] = [(("entry",), self.config.entry)]
        for name, each in self.config.roles.items():
            named += [(("roles", name, "can_create"), other) for other in each.can_create or ()]
        for path, role_name in named:
            if role_name is not None and role_name not in known:
                raise self._file.error(path, str(unknown_name("role", role_name, known)))

    def _role(self, name: str, definition: RoleConfig, plugins: Plugins) -> Any:
        with self.at("roles", name):
            if definition.use is None:
                role = plugins.first(
                    "jianmu_configured_role", name=name, definition=definition, project=self
                )
                if role is None:
                    raise ConfigError(
                        f"Role {name!r} has no `use`, so a model drives it. Install jianmu-swarm."
                    )
                return role
            for key in definition.model_fields_set - set(_KEYS_OF_PYTHON_ROLES):
                text = (
                    f"A role with `use` takes only {', '.join(_KEYS_OF_PYTHON_ROLES)}, not {key}."
                )
                raise ConfigError(text, ("roles", name, key))
            found = self.load_object(definition.use)
            role = checked_role(found() if isinstance(found, type) else found)
        if definition.model_fields_set != {"use"}:
            role = copy.copy(role)
            role.constraints = self.constraints(definition) or getattr(role, "constraints", None)
            role.description = definition.description or getattr(role, "description", "")
        return role

    def constraints(self, definition: RoleConfig) -> Constraints | None:
        """A role's `budget` and `sandbox`."""
        if definition.budget is None and definition.sandbox is None:
            return None
        budget = BudgetSpec(**definition.budget.model_dump()) if definition.budget else None
        return Constraints(budget, definition.sandbox)

    def load_object(self, reference: str) -> Any:
        """Import `module:name`, looking first beside the file."""
        module_name, _, attribute = reference.partition(":")
        if not (attribute and all(part.isidentifier() for part in module_name.split("."))):
            raise ConfigError(f"{reference!r} must look like 'module:name', such as 'roles:boss'.")
        found = self._import(module_name.removesuffix(".py"))
        for part in attribute.split("."):
            if not hasattr(found, part):
                public = (each for each in dir(found) if not each.startswith("_"))
                raise unknown_name(f"object in {module_name}", part, public)
            found = getattr(found, part)
        return found

    def _import(self, name: str) -> Any:
        for loaded, folder in list(_project_modules.items()):
            if folder != self.dir:
                del _project_modules[loaded]
                sys.modules.pop(loaded, None)
        with contextlib.suppress(ValueError):
            sys.path.remove(str(self.dir))
        sys.path.insert(0, str(self.dir))
        importlib.invalidate_caches()
        before = set(sys.modules)
        try:
            return importlib.import_module(name)
        except Exception as error:
            raise ConfigError(self._import_failure(name, error)) from error
        finally:
            for loaded in sys.modules.keys() - before:
                if self._is_own(loaded):
                    _project_modules[loaded] = self.dir

    def _is_own(self, module_name: str) -> bool:
        top = module_name.partition(".")[0]
        return (self.dir / f"{top}.py").is_file() or (self.dir / top / "__init__.py").is_file()

    def _import_failure(self, name: str, error: Exception) -> str:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return str(unknown_name("module", name, (each.stem for each in self.dir.glob("*.py"))))
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.dir)]
        place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        return f"Importing {name} failed{place}: {describe_error(error)}"


def _number(value: int | float | str) -> Any:
    """A value from the environment is text, even where a number is meant."""
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
