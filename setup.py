"""Builds the CPU kernels: the same sources once for each instruction set."""

import copy
import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("baton/engine/kernels/native")
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]

builds: dict[str, list[str]] = {"base": []}  # NEON on Arm, SSE2 on x86
if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
    builds |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw"]}


class ParallelBuild(build_ext):
    """Compiles all the instruction sets at once."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        # The builds share their sources, so in one folder they would overwrite each other's object files.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


setup(
    cmdclass={"build_ext": ParallelBuild},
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
    ],
)
