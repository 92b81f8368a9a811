from jianmu_model_anthropic import AnthropicClient
from tests.support.provider_contract import ConversationContract, OptionsContract
from tests.support.provider_failures import FailuresContract


class TestAnthropicClient(ConversationContract, OptionsContract, FailuresContract):
    client_class = AnthropicClient
