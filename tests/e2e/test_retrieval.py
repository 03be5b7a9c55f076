"""Embed, rerank and answer against one server, through stock clients."""

import re

import cohere
import openai
import pytest
from conftest import ROOT, serve
from langchain_openai import OpenAIEmbeddings

PAGE = (ROOT / "docs/retrieval.md").read_text()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The server that the manual starts."""
    models = tmp_path_factory.mktemp("retrieval") / "models.yaml"
    models.write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    with serve(models.parent, "--models", models) as url:
        yield url


def test_the_manuals_langchain_example_finds_and_uses_the_right_note(url, capsys):
    code = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    names = {}
    exec(code.replace("http://localhost:3000", url), names)
    assert len(names["found"]) == 3 and "Thursday" in names["best"]
    assert "Thursday" in capsys.readouterr().out


def test_the_manuals_llamaindex_example_finds_and_uses_the_right_note(url, capsys):
    code = re.findall(r"```python\n(.*?)```", PAGE, re.S)[1]
    names = {}
    exec(code.replace("http://localhost:3000", url), names)
    [source] = names["answer"].source_nodes
    assert "Thursday" in source.text and "Thursday" in capsys.readouterr().out


def test_coheres_client_reranks(url):
    documents = ["Rates rose.", "A cat sleeps on the sill.", "Dogs bark."]
    for client in [cohere.ClientV2, cohere.Client]:
        rerank = client(api_key="unused", base_url=url).rerank
        best, second = rerank(
            model="reranker", query="Where does the cat sleep?", documents=documents, top_n=2
        ).results
        assert best.index == 1 and best.relevance_score > second.relevance_score


def test_openais_default_base64_has_the_bits_of_floats(url):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").embeddings.create
    packed = create(model="embedder", input=["A cat sleeps.", "Rates rose."])
    plain = create(model="embedder", input="Rates rose.", encoding_format="float")
    assert packed.data[1].embedding == pytest.approx(plain.data[0].embedding, rel=1e-7, abs=0)
    assert len(packed.data[0].embedding) == 384 and packed.usage.prompt_tokens == 11


def test_tiktokens_ids_are_refused_with_the_setting(url, monkeypatch):
    class Encoding:
        """In place of tiktoken's, whose table is a download. Every id is one that BERT has too."""

        def encode(self, text, **options):
            return [15339, 1917]

        encode_ordinary = encode

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda name: Encoding())
    embeddings = OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_query("hello world")
