"""Mends Triton's interpreter where it is not like a GPU, and spares it work that has no effect."""

from dataclasses import replace

import torch
from triton.runtime import interpreter


def mend(monkeypatch):
    own, builder = interpreter._convert_float, interpreter.interpreter_builder

    def convert(values, source, target, rounding):
        """Its own loses the carry when it rounds up to a power of two in FP8, which halves the value."""
        if target.is_fp8e4nv():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return own(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    # It would do all integer arithmetic a second time in 64 bits, for assertions that are switched off.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
