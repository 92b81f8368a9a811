"""A project: `jianmu.yaml`, and the Python files beside it."""

from jianmu_core.config.project import Project
from jianmu_core.config.settings import ProjectConfig, RoleConfig, Section, check_section

__all__ = ["Project", "ProjectConfig", "RoleConfig", "Section", "check_section"]
