"""Code for CPUs other than the host's."""

import re

import pytest

from ortcore.testing import assert_close
from ortcore_native import target
from ortcore_native.compiler import Kernel, assembly
from ortcore_native.kernels import driver, pool
from tests.plugins.native import aarch64, avx512
from tests.plugins.native.samples import SAMPLES
from tests.plugins.native.support import assert_same_bits, run

pytestmark = pytest.mark.parametrize("sample", SAMPLES)

TARGETS = [
    ("x86-64", "x86_64-unknown-linux-gnu"),
    ("znver4", "x86_64-unknown-linux-gnu"),
    ("alderlake", "x86_64-pc-windows-msvc"),
    ("apple-m1", "arm64-apple-darwin"),
]


@pytest.mark.parametrize(("cpu", "triple"), TARGETS)
def test_kernels_compile_and_need_no_library(sample, cpu, triple):
    chosen = target.named(cpu, triple)
    kernels = {*aarch64.image_for(sample()[0], chosen).kernels.values()}
    if sample is SAMPLES[0]:
        kernels |= set(map(Kernel, (driver.drive, pool.dispatch, pool.work)))
    for kernel in kernels:
        text = assembly(kernel, chosen)
        named = re.findall(
            r"(?:movabsq\s+\$|\bcallq?\s+|\sbl\s+|:abs_g0\w*:|adrp\s+\w+, )([a-zA-Z_]\w*)", text
        )
        assert {
            name for name in named if not re.match(r"l?[lL]?(CPI|JTI)|__(real|[xyz]mm)", name)
        } == set()


@pytest.mark.skipif(
    not (aarch64.QEMU and aarch64.LINKER),
    reason="it needs qemu-user-static and binutils-aarch64-linux-gnu",
)
@pytest.mark.parametrize("cpu", ["cortex-a72", "neoverse-n1"])
def test_aarch64_gives_the_same_bits(sample, cpu, tmp_path):
    if not target.host().has_fma:
        pytest.skip("this CPU has no fused multiply-add")
    model, feed = sample()
    expected = run(model, feed)
    assert_same_bits(aarch64.run(model, list(feed.values()), expected, cpu, tmp_path), expected)


@pytest.mark.skipif(target.host().architecture != "x86_64", reason="the host is not an x86")
def test_a_cpu_with_no_vector_extensions_is_right(sample):
    model, feed = sample()
    for actual, expected in zip(run(model, feed, cpu="x86-64"), run(model, feed)):
        assert_close(actual, expected, 1e-5, 1e-5 * float(abs(expected).max()))


@pytest.mark.skipif(not target.host().has("avx2"), reason="the stand-in needs AVX2")
@pytest.mark.parametrize("cpu", ["skylake-avx512", "znver4"])
def test_avx512_and_vnni_give_the_same_bits(sample, cpu):
    model, feed = sample()
    expected = run(model, feed)
    with avx512.standing_in_for(cpu):
        assert_same_bits(run(model, feed), expected)
