"""A live web page for watching and steering Jianmu teams."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_studio.server import serve

__all__ = ["serve"]

__getattr__ = lazy_names(__name__, {"serve": "server"})
