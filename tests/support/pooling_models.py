"""Tiny embedding models and cross-encoders with random weights."""

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from baton.protocol.jobs import POOLING_SAMPLING, Job, PoolingParams
from tests.support.engines import generate
from tests.support.tiny_models import CORPUS, VOCAB_SIZE, make_tokenizer

REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH, MAX_LENGTH = 64, 100
TEXTS = ["fox", CORPUS, "The lazy dog, naïve as ever, slept.", "z" * 70, "far away", "dark woods " * 9]


def save_encoder(folder, family="bert", auto_class=AutoModel, **overrides):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": WIDTH,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "initializer_range": 0.15,
        "pad_token_id": 2,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | overrides)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer, has_types = make_tokenizer(), family == "bert"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 1)],
    )
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.convert_ids_to_tokens(2), None
    tokenizer.model_max_length = MAX_LENGTH
    tokenizer.save_pretrained(folder)
    if has_types:
        path = folder / "tokenizer_config.json"
        path.write_text(
            path.read_text().replace("{", '{"model_input_names": ["input_ids", "token_type_ids", "attention_mask"],', 1)
        )
    return folder


def save_reranker(folder, family="bert", **overrides):
    return save_encoder(folder, family, AutoModelForSequenceClassification, num_labels=1, **overrides)


def pool(engine, prompts, prefill_tokens=10_000, **params):
    """The results of an engine that is driven directly, with a row for each list of token ids."""
    jobs = [Job(str(n), each, POOLING_SAMPLING, pooling=PoolingParams(**params)) for n, each in enumerate(prompts)]
    return np.stack([np.frombuffer(sample.hidden, np.float32) for (sample,) in generate(engine, jobs, prefill_tokens)])
