"""Each framework's models, pointed at the scripted server."""

import agents
from anthropic import AsyncAnthropic
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

agents.set_tracing_disabled(True)

CLAUDE = "claude-opus-5-5"
AGENTS_MODELS = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}
LANGCHAIN_MODELS = {
    "anthropic": lambda url, **more: ChatAnthropic(model=CLAUDE, base_url=url, max_tokens=999, **more),
    "chat": lambda url, **more: ChatOpenAI(model="scripted", base_url=f"{url}/v1", use_responses_api=False, **more),
    "responses": lambda url, **more: ChatOpenAI(model="scripted", base_url=f"{url}/v1", use_responses_api=True, **more),
}


def pydantic_model(api, url):
    if api == "anthropic":
        client = AsyncAnthropic(base_url=url, api_key="dummy", max_retries=0)
        provider = AnthropicProvider(anthropic_client=client)
        return AnthropicModel(CLAUDE, provider=provider, settings={"max_tokens": 999})
    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0))
    return (OpenAIChatModel if api == "chat" else OpenAIResponsesModel)("gpt-5.5", provider=provider)
