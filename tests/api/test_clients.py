"""Real clients take the server for OpenAI's."""

import asyncio
import datetime
from typing import Literal

import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from support.replies import chat, outcome_of

ASKED = chat("Hi", model="boat", seed=1)


class Voyage(BaseModel):
    """Plan a voyage."""

    port: Literal["Oslo", "Cork"]
    day: datetime.date
    is_urgent: bool | None


@pytest.fixture(scope="module")
def plain_text(llama):
    return outcome_of(llama.answer(ASKED | {"max_tokens": 20})).choices[0].text


def test_openai_stream_helper(llama, plain_text):
    with llama.client.chat.completions.stream(**ASKED, max_tokens=20, logprobs=True, n=2) as stream:
        first, _ = stream.until_done().current_completion_snapshot.choices
    assert (first.message.content, len(first.logprobs.content)) == (plain_text, 20)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_completions(llama):
    asked = {"model": "boat", "prompt": "Hi", "seed": 1}
    streamed = "".join(
        chunk.choices[0].text for chunk in llama.client.completions.create(**asked, stream=True)
    )
    assert streamed == llama.client.completions.create(**asked).choices[0].text != ""


def test_openai_parse(llama):
    parsed = llama.client.chat.completions.parse(**ASKED, response_format=Voyage).choices[0].message.parsed
    with llama.client.chat.completions.stream(**ASKED, response_format=Voyage) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Voyage)
    with pytest.raises(openai.LengthFinishReasonError):
        llama.client.chat.completions.parse(**ASKED, response_format=Voyage, max_tokens=2)


def test_openai_sends_a_streamed_call_back_with_its_result(llama):
    tools = [openai.pydantic_function_tool(Voyage)]
    with llama.client.chat.completions.stream(**ASKED, tools=tools, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Voyage)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Booked."} for call in message.tool_calls]
    history = {"messages": [*ASKED["messages"], message, *results], "max_tokens": 3}
    assert llama.client.chat.completions.create(**ASKED | history, tools=tools).usage.completion_tokens == 3


def test_openai_raises_on_a_refusal_and_on_a_stream_that_fails(llama):
    with pytest.raises(openai.BadRequestError) as refused:
        llama.client.chat.completions.create(**ASKED, top_p=2, stream=True)
    assert (refused.value.code, refused.value.param) == ("invalid_value", "top_p")
    assert refused.value.request_id
    cut = {"stop": "!", "extra_body": {"guided_regex": "[0-9]{40}!a"}}
    with pytest.raises(openai.APIError, match="ended before it matched"):
        list(llama.client.chat.completions.create(**ASKED, **cut, stream=True))


@pytest.fixture
def langchain(llama):
    return ChatOpenAI(model="boat", base_url=f"{llama.url}/v1", api_key="none", seed=1, max_retries=0)


def test_langchain_text(langchain, plain_text):
    chunks = list(langchain.stream("Hi", max_tokens=20, stream_usage=True))
    streamed, whole = sum(chunks[1:], chunks[0]), langchain.invoke("Hi", max_tokens=20)
    assert streamed.content == whole.content == plain_text
    assert streamed.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"] == 20


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Voyage, method=method).invoke("Hi"), Voyage)


@pytest.mark.parametrize("output_type", [Voyage, NativeOutput(Voyage)], ids=["tool", "schema"])
def test_pydantic_ai(llama, output_type):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{llama.url}/v1", api_key="none", max_retries=0) as client:
            model = OpenAIChatModel("boat", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, output_type=output_type, model_settings={"seed": 1}, retries=0)
            async with agent.run_stream("Hi") as stream:
                streamed = await stream.get_output()
            return streamed, (await agent.run("Hi")).output

    streamed, whole = asyncio.run(run())
    assert isinstance(whole, Voyage)
    assert streamed == whole
