from typing import Literal

import anthropic
import pytest

from tests.support.cluster import MODEL

ASK = {
    "model": MODEL,
    "max_tokens": 100,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "extra_body": {"temperature": 0},
}


@pytest.fixture
def client(cluster):
    return anthropic.Anthropic(base_url=cluster.router.url, api_key="secret", max_retries=0)


def test_the_stream_helper_and_counting(client):
    whole = client.messages.create(**ASK)
    with client.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    counted = client.messages.count_tokens(model=MODEL, messages=ASK["messages"])
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens


def test_the_tool_runner_calls_a_function_and_sends_its_result_back(client):
    asked = []

    @anthropic.beta_tool
    def capital(country: Literal["France", "Japan"]) -> str:
        """Gives the capital of a country."""
        asked.append(country)
        return "It is Paris."

    choice = {"type": "any", "disable_parallel_tool_use": True}
    runner = client.beta.messages.tool_runner(**ASK, tools=[capital], tool_choice=choice)
    first = next(runner)
    runner.set_messages_params(lambda params: params | {"tool_choice": {"type": "none"}})
    last = runner.until_done()
    assert (first.stop_reason, asked) == ("tool_use", [first.content[-1].input["country"]])
    assert [block.type for block in last.content] == ["text"]
