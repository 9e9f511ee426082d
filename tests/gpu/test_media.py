"""M-RoPE and bidirectional images on the GPU back end, with CUDA graphs, against `transformers`."""

import pytest
import torch
from msgspec import structs

from tests.gpu.conftest import HEAD_SIZE
from tests.gpu.models import TOLERANCE, all_logprobs, on_device
from tests.support.engines import generate, job
from tests.support.tiny_models import VOCAB_SIZE

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": HEAD_SIZE, "initializer_range": 0.08}
CASES = {
    "qwen3_vl_moe": SMALL | {"num_hidden_layers": 2, "mlp_only_layers": [0, 1]},
    "gemma3": SMALL | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", CASES)
def test_every_token_after_an_image_is_right(tmp_path, family):
    from PIL import Image

    from tests.media.families import MultiModalOracle, save_multimodal

    folder = save_multimodal(tmp_path, family, torch.float16, **CASES[family])
    engine, oracle = on_device(folder, "flashinfer", max_num_seqs=2), MultiModalOracle(folder)
    image = Image.linear_gradient("L").resize((40, 24)).convert("RGB")
    inputs, (mm_item, own, _) = oracle.inputs(image, "what"), structs.astuple(preprocessed(engine, image))
    engine.mm_encoder.profile_run()  # A GPU's worker does this as it starts.
    assert preprocessed(engine, engine.mm_encoder.processor.largest_image()).mm_item.rows >= mm_item.rows
    prompt, placeholder = inputs["input_ids"][0].tolist(), engine.text.media_tokens["image"].placeholder
    start = prompt.index(placeholder) - own.index(placeholder)
    mm_item = structs.replace(mm_item, start=start, end=start + len(own))
    asked = structs.replace(job(prompt, 4, temperature=0, logprobs=VOCAB_SIZE), mm_items=(mm_item,))
    (samples,) = generate(engine, [asked], 20, embeddings={0: engine.mm_encoder.embed(image, mm_item)})
    tokens = [sample.token_id for sample in samples]
    written = oracle.model.generate(
        **inputs,
        max_new_tokens=4,
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    torch.testing.assert_close(all_logprobs(samples), torch.cat(written.logits).log_softmax(-1), atol=TOLERANCE, rtol=0)


def preprocessed(engine, image):
    return engine.mm_encoder.processor.preprocess(image, False, "digest", b"")
