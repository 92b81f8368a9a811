"""Keeps Jianmu snapshots in files."""

from jianmu_checkpoint_file.checkpointer import FileCheckpointer

__all__ = ["FileCheckpointer"]
