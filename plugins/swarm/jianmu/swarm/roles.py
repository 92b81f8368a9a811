"""`SwarmRole`: a role that a model drives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from py_trees import composites
from py_trees.behaviour import Behaviour

from jianmu.swarm.node import ALL_PROVIDER_TOOLS, SwarmNode
from jianmu_core import AgentProfile, ConfigError, Constraints, WaitMessage
from jianmu_react import ProviderTools, ReActConfig, SkillNodeConfig, Toolbox, ToolSpec
from jianmu_react.output import checked_output


class SwarmRole:
    """Builds one `SwarmNode` for each agent. Tools, skills and schemas are prepared only once.

    The model is `model_client_factory(profile)`, or *model_client*, or the team's default. The
    tools are those of the team's providers that *runtime_tool_names* allows, and *tools*.
    """

    def __init__(
        self,
        name: str,
        runtime: Any = None,
        system_prompt: str = "",
        model_client: Any = None,
        model_client_factory: Callable[[AgentProfile], Any] | None = None,
        tools: Iterable[ToolSpec] | None = None,
        runtime_tool_names: Iterable[str] | None = None,
        max_iterations: int = 15,
        constraints: Any = None,
        skills_dir: Any = None,
        enabled_skills: Sequence[str] | None = None,
        skill_files: Sequence[Any] | None = None,
        skill_prompt_mode: Literal["summary", "full"] = "summary",
        *,
        description: str = "",
        can_create: Iterable[str] | None = None,
        output: Any = None,
        output_key: str | None = None,
        trigger: Literal["once", "message", "always"] = "always",
        context_builder: Any = None,
        max_errors: int = 5,
        max_repeats: int = 3,
        stream: bool = True,
    ) -> None:
        if isinstance(runtime, str):
            raise ConfigError("SwarmRole's second argument is a runtime. Write system_prompt=...")
        lists = {"can_create": can_create, "runtime_tool_names": runtime_tool_names, "tools": tools}
        for option, value in lists.items():
            if isinstance(value, str) or callable(value):
                raise ConfigError(f"{option} is a list, even if it has only one item.")
        self.name = name
        self.runtime = runtime
        self.system_prompt = system_prompt
        self.model_client = model_client
        self.model_client_factory = model_client_factory
        self.description = description
        self.trigger = trigger
        self.can_create = None if can_create is None else list(can_create)
        self.constraints = None if constraints is None else Constraints.of(constraints)
        self.output = None if output is None else checked_output(output)
        self.output_key = output_key
        self.config = ReActConfig(
            max_iterations, max_errors, max_repeats, True, stream, context_builder
        )
        self.skills = SkillNodeConfig(
            skills_dir, enabled_skills, skill_files or (), skill_prompt_mode
        )
        allowed = [ALL_PROVIDER_TOOLS]
        if runtime_tool_names is not None:
            allowed = [ProviderTools(each, required=False) for each in runtime_tool_names]
        self._toolbox = Toolbox([*allowed, *(tools or ()), *self.skills.tools])

    def build_tree(self, profile: AgentProfile) -> Behaviour:
        """The agent's tree."""
        node = SwarmNode(
            self.name,
            system_prompt=self.system_prompt,
            model_client=self._model_for(profile),
            tools=self._toolbox,
            skills=self.skills,
            output=self.output,
            output_key=self.output_key,
            config=self.config,
        )
        if self.trigger == "once" and profile.task is None:
            # Its one run must not be spent before there is anything to do.
            return composites.Sequence(self.name, memory=True, children=[WaitMessage(), node])
        return node

    def _model_for(self, profile: AgentProfile) -> Any:
        """None leaves the choice to the runtime that the node finds itself in."""
        factory = self.model_client_factory
        client = None if factory is None else factory(profile)
        if client is None:
            client = self.model_client
        if client is None and self.runtime is not None:
            client = getattr(self.runtime, "default_model_client", None)
            if client is None:
                raise ConfigError(
                    f"Role {self.name!r} has no model. Give it a model_client or a "
                    "model_client_factory, or give the runtime a default_model_client."
                )
        return client
