from jianmu_model_openai import OpenAIClient
from tests.support.provider_contract import ConversationContract, OptionsContract
from tests.support.provider_failures import FailuresContract


class TestOpenAIClient(ConversationContract, OptionsContract, FailuresContract):
    client_class = OpenAIClient
