"""Reports prompt logprobs, which go straight to the router from whichever worker prefills the prompt."""

from baton.engine.executor.overlap import StepResult
from baton.protocol.messages import PromptLogprobs
from baton.worker.component import Component, WorkerContext


class PromptLogprobsReporter(Component):
    """Sends a `PromptLogprobs` event for each prefill chunk of a job that asks for them."""

    def __init__(self, context: WorkerContext) -> None:
        self._jobs = context.jobs

    def before_commit(self, step: StepResult) -> None:
        if not any(chunk.sequence.scores_prompt for chunk in step.chunks):
            return
        # In a step's samples, those of prompt tokens come after those of all the new tokens.
        offset = sum(len(chunk.sampled) for chunk in step.chunks)
        for chunk in step.chunks:
            samples = step.samples[offset : offset + len(chunk.scored)]
            offset += len(samples)
            if samples and chunk.sequence in self._jobs:
                self._jobs.report(chunk.sequence, PromptLogprobs(chunk.sequence.job.id, chunk.start, samples))
