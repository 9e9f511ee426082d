"""Corrects Triton's interpreter where it is not like a GPU, and spares it work that has no effect."""

from dataclasses import replace

import torch
from triton.runtime import interpreter


def mend(monkeypatch):
    own = interpreter._convert_float

    def convert(values, source, target, rounding):
        """Triton loses the carry when it rounds up to a power of two in FP8, which halves the value."""
        if target.is_fp8e4nv():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return own(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    speed_up(monkeypatch.setattr)


def speed_up(replace_attribute=setattr):
    builder, launch, patch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched = set()

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    def patch_once(function):
        """Triton would patch all of `triton.language` again each time that a kernel calls a function like `tl.sum`."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    replace_attribute(interpreter.GridExecutor, "__call__", launch_afresh)
    replace_attribute(interpreter, "_patch_lang", patch_once)
    # Triton would do all integer arithmetic a second time in 64 bits, for assertions that are switched off.
    replace_attribute(builder, "options", replace(builder.options, sanitize_overflow=False))
