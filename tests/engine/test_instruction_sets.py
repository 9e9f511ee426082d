"""The builds that this machine cannot run as they are must give the same bits as the AVX2 build."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from baton.engine.kernels.cpu_arithmetic import has_bfloat_dot, integer_instructions
from baton.engine.kernels.native_library import Instructions, usable_builds

pytestmark = [pytest.mark.slow, pytest.mark.skipif("avx2" not in usable_builds(), reason="compares with AVX2")]

NATIVE = Path(__file__).parents[2] / "baton/engine/kernels/native"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]


def compiled(folder, compiler, flags, emulator=()):
    """Returns a function that prints the checksums, for some instructions for integers and for bfloat16."""
    sources = [Path(__file__).with_name("checksums.cpp"), *NATIVE.glob("*.cpp")]
    program = folder / "checksums"
    common = ["-std=c++17", "-O2", "-pthread", "-ffp-contract=off", "-Wno-psabi", f"-I{NATIVE}"]
    subprocess.run([compiler, *common, *flags, *sources, "-o", program], check=True)

    def checksums(integers, bfloat_dot=False):
        command = [*emulator, program, str(int(integers)), *(["dot"] if bfloat_dot else [])]
        return subprocess.check_output(command, text=True).splitlines()

    return checksums


@pytest.fixture(scope="module")
def avx2(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("avx2"), "c++", AVX2)


@pytest.fixture(scope="module")
def expected(avx2):
    lines = avx2(Instructions.PLAIN)
    assert len(set(lines)) > 180
    return lines


def test_the_integer_instructions_of_avx2(avx2, expected):
    assert all(avx2(each) == expected for each in integer_instructions("avx2"))


def test_neon_and_its_dot_products_under_emulation(tmp_path, expected):
    if not os.environ.get("CI") and not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    neon = compiled(tmp_path, "aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64", "-cpu", "max"])
    assert all(neon(each) == expected for each in (Instructions.PLAIN, Instructions.WIDENING, Instructions.DOT))


def test_the_tiles_and_instructions_of_avx512(tmp_path, expected):
    """On a processor without AVX-512, this covers all but its intrinsics."""
    is_real = "avx512" in usable_builds()
    avx512 = compiled(tmp_path, "c++", AVX2 + (["-mavx512f", "-mavx512bw"] if is_real else ["-DBATON_LANES=16"]))
    for each in integer_instructions("avx512") if is_real else [Instructions.WIDENING]:
        assert avx512(each, has_bfloat_dot("avx512")) == expected
