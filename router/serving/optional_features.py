"""The fields that only some models or requests can honour: adapters, beams, hidden states and routed experts."""

import base64
from array import array

from msgspec import structs

from baton.protocol.jobs import Sample, SamplingParams
from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError

_NOT_WITH_BEAMS = (
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "allowed_token_ids",
    "logits_processors",
    "return_hidden_states",
    "return_routed_experts",
)


def adapter_for(request: GenerationRequest, model: ServedModel, named_by_model: str | None) -> str | None:
    if not (name := request.lora_path):
        return named_by_model
    param = request.sent_as("lora_path")
    if name not in (adapters := model.adapters()):
        known = ", ".join(map(repr, list(adapters)[:50])) or "there are none"
        raise ApiError(
            400, f"{param} takes only the name of a registered adapter ({known}), never a file.", param=param
        )
    if named_by_model not in (None, name):
        raise ApiError(400, f"model and {param} name different adapters; send only one.", param=param)
    return name


def with_extras(
    sampling: SamplingParams, request: GenerationRequest, model: ServedModel, prompts: int, grammar: str | None
) -> SamplingParams:
    if request.length_penalty != 1 and not request.use_beam_search:
        raise ApiError(400, "length_penalty needs use_beam_search; leave it out.", param="length_penalty")
    if request.routed_experts_start_len and not request.return_routed_experts:
        raise ApiError(400, "routed_experts_start_len needs return_routed_experts.", param="routed_experts_start_len")
    asked = [
        name for name in ("use_beam_search", "return_hidden_states", "return_routed_experts") if getattr(request, name)
    ]
    if not asked:
        return sampling
    if model.is_simulated:
        raise ApiError(400, f"These workers are simulated, so they cannot do {asked[0]}; leave it out.", param=asked[0])
    if request.use_beam_search:
        return _searching(sampling, request, grammar)
    if param := "return_routed_experts" * request.return_routed_experts:
        if model.workers and not any(worker.info.has_experts for worker in model.workers):
            raise ApiError(400, f"This model has no experts; leave out {param}.", param=param)
        if prompts * request.choices > 1:
            raise ApiError(400, f"{param} is for one choice of one prompt; send a request for each.", param=param)
    hidden, experts = bool(request.return_hidden_states), request.return_routed_experts
    return structs.replace(sampling, hidden_states=hidden, experts=experts, prompt_experts=experts)


def _searching(sampling: SamplingParams, request: GenerationRequest, grammar: str | None) -> SamplingParams:
    """Beams are ranked by the model's own logprobs, so nothing may steer them."""
    given = [name for name in _NOT_WITH_BEAMS if getattr(request, name)]
    given += ["repetition_penalty"] * (request.repetition_penalty not in (None, 1))
    given += ["prompt_logprobs or echo with logprobs"] * sampling.scores_prompt
    given += ["a grammar or tools"] * bool(grammar or sampling.logit_bias)
    if given:
        raise ApiError(400, f"Beam search cannot go with {given[0]}; leave one out.", param="use_beam_search")
    width, stops = request.best_of or request.n, sampling.stop_token_ids
    return SamplingParams(
        seed=0,
        max_tokens=sampling.max_tokens,
        temperature=0.0,
        min_tokens=sampling.min_tokens,
        stop_token_ids=stops,
        logprobs=max(sampling.logprobs or 0, width + len(stops)),  # enough to fill the beams, whichever of them end
        beams=width,
        length_penalty=request.length_penalty,
    )


def room_for_beams(request: GenerationRequest, model: ServedModel, prompt_length: int) -> int:
    """The most tokens with which all beams fit into every decode worker's pool."""
    rooms = (
        (worker.load.kv_blocks_total - prompt_length // size) // (request.best_of or request.n) * size - size
        for worker in model.decoders
        if (size := worker.info.fingerprint.block_size)
    )
    return max(1, min(rooms, default=model.max_model_len))


def hidden_states(samples: list[Sample]) -> list[float]:
    return array("f", samples[-1].hidden).tolist() if samples else []


def routed_experts(prompt_scores: list[Sample], samples: list[Sample], start: int) -> str:
    """As SGLang gives them: int32 [token, layer, expert] in base64, for every token but the last."""
    rows = [*prompt_scores, *samples][start:] if samples else []
    return base64.b64encode(array("i", array("h", b"".join(row.experts for row in rows)))).decode()
