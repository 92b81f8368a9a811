"""The peers' side of each benchmark, each used as its own documentation recommends.

These modules run in the peers' virtual environment. Importing this package, which comes before
any of them, turns every peer's telemetry off.
"""

import os

for _name in [name for name in os.environ if name.startswith(("DBOS__", "OTEL_"))]:
    del os.environ[_name]
os.environ.update(
    DO_NOT_TRACK="1",
    OTEL_SDK_DISABLED="true",
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    ENABLE_INSTRUMENTATION="false",  # Agent Framework
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
)
