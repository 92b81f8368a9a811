"""The names in spans and metrics.

They follow OpenTelemetry's GenAI and messaging conventions as of release 1.41. Those are still in
development and their Python constants are deprecated, so they are spelt out here.
"""

from typing import Any

Attributes = dict[str, Any]

SCOPE = "jianmu"

INVOKE_WORKFLOW = "invoke_workflow"
INVOKE_AGENT = "invoke_agent"
CREATE_AGENT = "create_agent"
CHAT = "chat"
EXECUTE_TOOL = "execute_tool"
SEND = "send"
PROCESS = "process"

OPERATION = "gen_ai.operation.name"
WORKFLOW_NAME = "gen_ai.workflow.name"
AGENT_ID = "gen_ai.agent.id"
AGENT_NAME = "gen_ai.agent.name"
CONVERSATION_ID = "gen_ai.conversation.id"
PROVIDER = "gen_ai.provider.name"
MODEL = "gen_ai.request.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
TOKEN_TYPE = "gen_ai.token.type"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"

MESSAGING_SYSTEM = "messaging.system"
MESSAGING_OPERATION = "messaging.operation.name"
MESSAGING_OPERATION_TYPE = "messaging.operation.type"
DESTINATION = "messaging.destination.name"
MESSAGE_ID = "messaging.message.id"

ERROR_TYPE = "error.type"

REQUEST_ID = "jianmu.request.id"
RESUMED = "jianmu.resumed"
RUN = "jianmu.run.number"
RUN_STATUS = "jianmu.run.status"
RECIPIENT_ID = "jianmu.message.recipient_id"
CONTENT = "jianmu.message.content"
DEAD_LETTER_ID = "jianmu.dead_letter.id"
TASK = "jianmu.agent.task"
COST = "jianmu.usage.cost"

TOKEN_USAGE = "gen_ai.client.token.usage"
OPERATION_DURATION = "gen_ai.client.operation.duration"
SENT_MESSAGES = "messaging.client.sent.messages"
CONSUMED_MESSAGES = "messaging.client.consumed.messages"
MAILBOX_DEPTH = "jianmu.mailbox.depth"
DEAD_LETTERS = "jianmu.dead_letters"


def messaging(operation: str, destination: str) -> Attributes:
    """What the spans and the metrics of one kind of message have in common."""
    return {
        MESSAGING_SYSTEM: SCOPE,
        MESSAGING_OPERATION: operation,
        MESSAGING_OPERATION_TYPE: operation,
        DESTINATION: destination,
    }
