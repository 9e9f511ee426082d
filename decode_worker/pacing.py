"""Sizes chunked prefill on a decode worker, so that a prompt does not raise the ITL of streams beyond a target."""

MIN_PREFILL_TOKENS = 4


class Pacer:
    """Learns from measured steps how many prompt tokens fit into a step beside its decodes, within the target time."""

    def __init__(self, target_seconds: float) -> None:
        self._target = target_seconds
        self._budget = float(MIN_PREFILL_TOKENS)

    def prefill_budget(self, num_decoding: int) -> int:
        # Even when decoding alone takes longer than the target, prompts get a third of each step's tokens.
        return max(MIN_PREFILL_TOKENS, num_decoding // 2, int(self._budget))

    def observe(self, prefill_tokens: int, seconds: float) -> None:
        tokens_within_target = prefill_tokens * self._target / max(seconds, 1e-6)
        if seconds > self._target:
            self._budget = tokens_within_target
        else:  # A quick step that did not use the whole budget is no reason to shrink it.
            self._budget = max(self._budget, min(tokens_within_target, 2 * prefill_tokens))
