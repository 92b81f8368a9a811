"""Every stock context builder, through its whole suite."""

import pytest

from jianmu_core import AgentRuntime
from jianmu_testing import ContextBuilderContract

BUILDERS = [
    {"use": "token_budget", "max_tokens": 400},
    {"use": "summarise", "max_tokens": 400},
    {"use": "dedupe", "min_chars": 20},
]


class TestStockBuilders(ContextBuilderContract):
    @pytest.fixture(params=BUILDERS, ids=lambda choice: choice["use"])
    def builder(self, request):
        return AgentRuntime(context_builder=request.param).context_builder
