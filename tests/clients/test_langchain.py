import pytest
from langchain_openai import ChatOpenAI

from tests.clients.test_openai import Capital
from tests.support.cluster import MODEL

QUESTION = "What is the capital of France?"


@pytest.fixture
def llm(cluster):
    return ChatOpenAI(model=MODEL, base_url=cluster.url, api_key="secret", temperature=0, max_tokens=100)


def test_text(llm):
    answer = llm.invoke(QUESTION)
    assert "Paris" in answer.content
    assert answer.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in llm.stream(QUESTION)) == answer.content


def test_tools(llm):
    with_tools = llm.bind_tools([Capital], tool_choice="any", parallel_tool_calls=False)
    (call,) = with_tools.invoke(QUESTION).tool_calls
    first, *rest = with_tools.stream(QUESTION)
    assert call["name"] == "Capital"
    assert Capital(**sum(rest, first).tool_calls[0]["args"]) == Capital(**call["args"])


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(llm, method):
    assert isinstance(llm.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)
