"""Keeps a prompt from stalling the streams that share its worker."""

FEWEST_TOKENS = 4


class Pacer:
    """Learns from measured steps how many prompt tokens fit into one beside the decoding."""

    def __init__(self, target_seconds: float) -> None:
        self._target = target_seconds
        self._tokens = float(FEWEST_TOKENS)

    def prefill_tokens(self, num_decoding: int) -> int:
        # When decoding alone takes longer than the target, prompts still get a third of each step's rows.
        return max(FEWEST_TOKENS, num_decoding // 2, int(self._tokens))

    def observe(self, prefill_tokens: int, seconds: float) -> None:
        fitting = prefill_tokens * self._target / max(seconds, 1e-6)
        if seconds > self._target:
            self._tokens = fitting
        else:  # a quick step that was not full is no reason to shrink
            self._tokens = max(self._tokens, min(fitting, 2 * prefill_tokens))
