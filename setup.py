"""Builds the CPU kernels: the same sources once for each instruction set."""

import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("baton/engine/kernels/native")
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]

builds: dict[str, list[str]] = {"base": []}  # NEON on Arm, SSE2 on x86
if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
    builds |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f"]}

setup(
    ext_modules=[
        Extension(
            f"baton.engine.kernels._native_{name}",
            sources=sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # with no compiler, the engine warns and runs on the reference back end
        )
        for name, flags in builds.items()
    ]
)
