"""Padded tokens hold NaN under `check=true`, so one that entered a pool would show."""

import torch
import transformers

from tests.support.engines import PROMPTS, settings_in
from tests.support.vision_models import words_tokenizer
from tests.support.workloads import LEVELS, serve, slow
from tools.host import write_tiny_model

pytestmark = slow
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Graphs replay.", "A batch is padded to its capture size.", "Cats sleep."]
QUERY = "What is padded?"


def embed_texts(llm):
    return [result.outputs.embedding for result in llm.embed(TEXTS, use_tqdm=False)]


def embed_tokens(llm):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)]


def rerank(llm):
    return [result.outputs.score for result in llm.score(QUERY, TEXTS, use_tqdm=False)]


def assert_close(got, wanted):
    torch.testing.assert_close(torch.tensor(got), wanted, atol=1e-4, rtol=1e-3)


@LEVELS
@torch.no_grad()
def test_embeddings_and_a_request_for_full_graphs(tmp_path, level):
    config = {"cudagraph_mode": "FULL"} if level else {}
    served = serve(
        tmp_path, EMBEDDER, level, embed_texts, skip_tokenizer_init=False, compilation_config=config
    )
    tokenizer, model = (
        c.from_pretrained(EMBEDDER) for c in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    means = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
    assert_close(served.result, torch.nn.functional.normalize(means))
    if level:
        requested, effective, reason = settings_in(served.report)["cudagraph_mode"]
        assert (requested, effective) == ("FULL", "PIECEWISE") and "pooling" in reason
    assert served.replayed(level, "PIECEWISE")


@LEVELS
@torch.no_grad()
def test_reranking(tmp_path, level):
    served = serve(tmp_path, RERANKER, level, rerank, skip_tokenizer_init=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    assert_close(
        served.result, torch.cat([model(**tokenizer(QUERY, t, return_tensors="pt"))[0][0] for t in TEXTS])
    )
    assert served.replayed(level, "PIECEWISE")


@LEVELS
@torch.no_grad()
def test_a_causal_model_with_chunked_prefill(tmp_path, level):
    qwen3 = write_tiny_model("qwen3", tmp_path / "model")
    words_tokenizer([]).save_pretrained(qwen3)
    sizes = {"cudagraph_capture_sizes": [16]}
    served = serve(
        tmp_path,
        qwen3,
        level,
        embed_tokens,
        runner="pooling",
        skip_tokenizer_init=False,
        enable_chunked_prefill=True,
        max_num_batched_tokens=16,
        compilation_config=sizes,
    )
    model = transformers.AutoModel.from_pretrained(qwen3)
    last = torch.cat([model(torch.tensor([prompt]))[0][:, -1] for prompt in PROMPTS])
    assert_close(served.result, torch.nn.functional.normalize(last))
    assert served.replayed(level, "PIECEWISE")
