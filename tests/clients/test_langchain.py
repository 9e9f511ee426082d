import pytest
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_community.document_compressors import JinaRerank, jina_rerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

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


def test_retrieval_with_an_embedder_a_reranker_and_a_chat_model_behind_one_router(cluster, llm, monkeypatch):
    monkeypatch.setattr(jina_rerank, "JINA_API_URL", f"{cluster.url}/rerank")  # The class has no field for it.
    facts = ["The lighthouse is painted green.", "The keeper of the lighthouse is called Marta.", "Bread needs yeast."]
    embeddings = OpenAIEmbeddings(
        model="embedder", base_url=cluster.url, api_key="secret", check_embedding_ctx_length=False
    )
    nearest = InMemoryVectorStore.from_texts(facts, embeddings).as_retriever(search_kwargs={"k": 2})
    reranker = JinaRerank(model="reranker", jina_api_key="secret", top_n=1)
    question = "What is the keeper of the lighthouse called?"
    (best,) = ContextualCompressionRetriever(base_retriever=nearest, base_compressor=reranker).invoke(question)
    assert best.page_content == facts[1]
    assert "Marta" in llm.invoke(f"{best.page_content}\n\n{question}").content
