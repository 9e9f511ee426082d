"""Automatic speech recognition (ASR): transcribes audio with Whisper."""

from pathlib import Path
from typing import Any

import torch
import transformers

from baton.engine.checkpoint.files import find
from baton.media_worker.audio_io import read_audio
from baton.media_worker.settings import MediaSettings
from baton.protocol.media import InvalidTask, TaskInput, TaskResult, Transcribe, Transcript, TranscriptSegment
from baton.runtime.startup import StartupError, first_line
from baton.worker.task_runner import ReportProgress

_FILES = ["*.json", "merges.txt", "model*.safetensors"]
_MAX_PROMPT_TOKENS = 200


def fetch_whisper(model: str, revision: str | None) -> Path:
    def check(config: dict[str, Any]) -> None:
        if config.get("model_type") != "whisper":
            raise StartupError(f"{model} is not a Whisper model; use one, such as openai/whisper-tiny")

    return find(model, revision, "config.json", _FILES, check)


class AsrRunner:
    """Runs `Transcribe` tasks on a Whisper model."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, limits: MediaSettings) -> None:
        self._limits = limits
        try:
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(folder)
            self._model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
                folder, dtype=dtype, use_safetensors=True
            )
        except Exception as error:  # transformers raises many kinds of error.
            raise StartupError(f"cannot load {folder} ({first_line(error)[:300]}); download it again") from None
        self._model.to(device)
        codes = getattr(self._model.generation_config, "lang_to_id", None) or {}
        self._languages = {number: token.strip("<|>") for token, number in codes.items()}

    @torch.inference_mode()
    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        assert isinstance(work, Transcribe)
        model, extractor, tokenizer = self._model, self._processor.feature_extractor, self._processor.tokenizer
        language = work.language and work.language.lower().partition("-")[0]
        if language and language not in (self._languages.values() or ["en"]):
            raise InvalidTask(f"The model knows no language {language[:20]!r}; use a code such as en.", "language")
        samples = read_audio(work.data, extractor.sampling_rate, self._limits, work.may_be_silent)
        seconds = len(samples) / extractor.sampling_rate
        if not samples.any():  # Whisper hallucinates words when it is given silence.
            return TaskResult(transcript=Transcript(seconds, language or "", []))
        long_form = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
        inputs = extractor(
            samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", return_attention_mask=True, **long_form
        ).to(model.device, model.dtype)
        options: dict[str, Any] = {"temperature": work.temperature}
        if self._languages:
            language = language or self._languages[int(model.detect_language(inputs.input_features)[0])]
            options |= {"language": language, "task": "transcribe"}
        if work.prompt:
            prompt = " " + work.prompt.strip()
            prompt_ids = tokenizer(prompt, add_special_tokens=False, split_special_tokens=True).input_ids
            text_ids = [token for token in prompt_ids if token < tokenizer.eos_token_id][-_MAX_PROMPT_TOKENS:]
            start = tokenizer.convert_tokens_to_ids("<|startofprev|>")
            options["prompt_ids"] = torch.tensor([start, *text_ids], device=model.device)
        result = model.generate(
            **inputs,
            **options,
            return_timestamps=True,
            return_segments=True,
            monitor_progress=lambda positions: report(float(positions[0, 0] / positions[0, 1])),
        )
        segments = []
        for segment in result["segments"][0]:
            tokens = [token for token in segment["tokens"].tolist() if token < tokenizer.eos_token_id]
            start, end = (round(min(float(segment[key]), seconds), 2) for key in ("start", "end"))
            if tokens:
                segments.append(TranscriptSegment(start, end, tokenizer.decode(tokens), tokens))
        return TaskResult(transcript=Transcript(seconds, language or "en", segments))
