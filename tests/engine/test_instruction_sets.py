"""The builds that this machine cannot run as they are must give the same bits as the AVX2 build."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from baton.engine.kernels.native_library import usable_builds

pytestmark = [pytest.mark.slow, pytest.mark.skipif("avx2" not in usable_builds(), reason="compares with AVX2")]

NATIVE = Path(__file__).parents[2] / "baton/engine/kernels/native"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]


def checksums(folder, compiler, flags, emulator=()):
    sources = [Path(__file__).with_name("checksums.cpp"), *NATIVE.glob("*.cpp")]
    program = folder / "checksums"
    common = ["-std=c++17", "-O2", "-pthread", "-ffp-contract=off", "-Wno-psabi", f"-I{NATIVE}"]
    subprocess.run([compiler, *common, *flags, *sources, "-o", program], check=True)
    return subprocess.run([*emulator, program], check=True, capture_output=True, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = checksums(tmp_path_factory.mktemp("avx2"), "c++", AVX2)
    assert len(set(lines)) > 100
    return lines


def test_neon_under_emulation(tmp_path, expected):
    if not os.environ.get("CI") and not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    assert checksums(tmp_path, "aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]) == expected


def test_the_tiles_of_avx512(tmp_path, expected):
    """On a processor without AVX-512, this covers all but its three intrinsics."""
    flags = ["-mavx512f"] if "avx512" in usable_builds() else ["-DBATON_LANES=16"]
    assert checksums(tmp_path, "c++", AVX2 + flags) == expected
