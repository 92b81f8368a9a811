"""Every stock tool provider, through its whole suite."""

import sys

import pytest

from jianmu.swarm import SwarmToolProvider
from jianmu_core import Constraints
from jianmu_mcp import MCPToolProvider
from jianmu_sandbox.plugin import SandboxToolProvider
from jianmu_testing import ToolProviderContract

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("echo")

@server.tool(description="Say the text again.", structured_output=False)
def echo(text: str) -> str:
    return text

server.run()
"""


class TestSwarmTools(ToolProviderContract):
    @pytest.fixture
    def provider(self):
        return SwarmToolProvider

    @pytest.fixture
    def examples(self):
        return [("join_group", {"group_id": "crew"}, {"joined": "crew"})]


class TestMcpTools(ToolProviderContract):
    @pytest.fixture
    def provider(self, tmp_path):
        return MCPToolProvider(
            {"mine": {"command": [sys.executable, "-c", MCP_SERVER]}}, base_dir=tmp_path
        )

    @pytest.fixture
    def examples(self):
        return [("mine__echo", {"text": "建木"}, "建木")]


class TestSandboxTools(ToolProviderContract):
    @pytest.fixture
    def provider(self):
        return SandboxToolProvider

    @pytest.fixture
    def constraints(self, tmp_path):
        (tmp_path / "notes.txt").write_text("sand\n")
        return Constraints(sandbox={"workspace": str(tmp_path)})

    @pytest.fixture
    def examples(self):
        return [("read_file", {"path": "notes.txt"}, "sand\n")]
