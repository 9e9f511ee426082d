"""Request fields that Baton knows but does not act on. Ignoring most of them would give a wrong answer."""

import logging
from typing import Any

from router.errors import ApiError

log = logging.getLogger(__name__)

HARMLESS = frozenset(
    {"user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls", "prediction"}
    | {"prompt_cache_retention", "request_id", "rid"}
)

_OFF: tuple[Any, ...] = (False, "", [], {})
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # Each with the values that ask for nothing, which are accepted.
    "best_of": (1,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "prompt_logprobs": (),
    "enable_thinking": (),
    **dict.fromkeys(
        """
        adapter_path allowed_token_ids audio bad_words bootstrap_host bootstrap_port bootstrap_room chat_template
        chat_template_kwargs continue_final_message custom_logit_processor custom_params disagg_prefill_dp_rank
        disaggregated_params documents ebnf echo extra_key frequency_penalty functions guided_choice guided_grammar
        guided_json guided_regex images_config include_stop_str_in_output json_schema kv_transfer_params logit_bias
        logits_processors lora_path lora_request min_p min_tokens no_stop_trim presence_penalty prompt_token_ids
        reasoning_effort regex return_hidden_states return_routed_experts return_tokens_as_token_ids routed_dp_rank
        sampling_params_list stop_regex structured_outputs suffix tools truncate_prompt_tokens use_beam_search
        verbosity web_search_options
        """.split(),  # noqa: SIM905
        _OFF,
    ),
}
_MOST_LOGGED = 1000


class ExtraFields:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def check(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if name in UNSUPPORTED:
                if value not in UNSUPPORTED[name]:
                    raise ApiError(
                        400, f"{name} is not supported; leave it out.", param=name, code="unsupported_parameter"
                    )
            elif name not in HARMLESS and name[:100] not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name[:100])
                log.warning("ignoring the unknown request field %r", name[:100])
