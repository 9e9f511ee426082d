import asyncio
import math
from typing import Literal

import openai
from pydantic import BaseModel, Field

from tests.batches.client import finish, line, submit
from tests.support.cluster import MODEL

ASK = {"model": MODEL, "messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


class Capital(BaseModel):
    """The capital of a country."""

    city: str = Field(max_length=30)
    continent: Literal["Europe", "Asia"]


def test_sync_and_async_streamed_and_not(cluster):
    expected = cluster.client.chat.completions.create(**ASK).choices[0].message.content
    assert "Paris" in expected

    async def main():
        async with openai.AsyncOpenAI(base_url=cluster.url, api_key="secret") as client:
            async with client.chat.completions.stream(**ASK) as stream:
                streamed = "".join([event.delta async for event in stream if event.type == "content.delta"])
            completion = await client.completions.create(model=MODEL, prompt="1, 2, 3,", max_tokens=2, temperature=0)
            return streamed, completion.choices[0].text, (await client.models.retrieve(MODEL)).id

    assert asyncio.run(main()) == (expected, " 4", MODEL)


def test_parse_and_its_stream_helper(cluster):
    parsed = cluster.client.chat.completions.parse(**ASK, response_format=Capital).choices[0].message.parsed
    assert parsed.city == "Paris"
    with cluster.client.chat.completions.stream(**ASK, response_format=Capital) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_a_tool_call_and_its_result(cluster):
    tools = {"tools": [openai.pydantic_function_tool(Capital)], "parallel_tool_calls": False}
    message = cluster.client.chat.completions.parse(**ASK, **tools, tool_choice="required").choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)
    messages = [*ASK["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "It is Paris."}]
    after = cluster.client.chat.completions.create(
        **ASK | {"messages": messages}, **tools, tool_choice="none", max_tokens=30
    )
    assert after.choices[0].message.content


def test_embeddings_at_once_and_in_a_batch(cluster):
    texts = ["A cat sleeps.", "A kitten is asleep.", "Taxes are due in April."]
    cat, kitten, taxes = (
        each.embedding for each in cluster.client.embeddings.create(model="embedder", input=texts).data
    )
    assert math.dist(cat, kitten) < math.dist(cat, taxes)
    lines = [line(n, {"model": "embedder", "input": text}, "/v1/embeddings") for n, text in enumerate(texts)]
    _, output, _ = finish(cluster.client, submit(cluster.client, lines, "/v1/embeddings"))
    assert [each["response"]["body"]["data"][0]["embedding"] for each in output] == [cat, kitten, taxes]
