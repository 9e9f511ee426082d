import agents
import openai

from tests.clients.test_openai import Capital
from tests.support.cluster import MODEL

ASK = {"model": MODEL, "input": "What is the capital of France?", "temperature": 0}


def test_create_stream_and_parse(cluster):
    responses = cluster.client.responses
    first = responses.create(**ASK)
    assert "Paris" in first.output_text
    with responses.stream(**ASK) as stream:
        assert (
            "".join(event.delta for event in stream if event.type == "response.output_text.delta") == first.output_text
        )
        assert stream.get_final_response().output_text == first.output_text
    follow_up = ASK | {"input": "Say that as JSON.", "previous_response_id": first.id}
    assert "Paris" in responses.parse(**follow_up, text_format=Capital).output_parsed.city


def test_an_agent_with_a_forced_tool_and_an_output_type(cluster):
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # so small a model would call it for ever
    def look_up(capital: Capital) -> str:
        """Checks a capital."""
        asked.append(capital)
        return "The capital of France is Paris, in Europe."

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(base_url=cluster.url, api_key="secret"))
    settings = agents.ModelSettings(tool_choice="look_up", temperature=0, max_tokens=200)
    agent = agents.Agent("geographer", model=model, model_settings=settings, tools=[look_up], output_type=Capital)
    assert isinstance(agents.Runner.run_sync(agent, ASK["input"]).final_output, Capital)
    assert asked
