"""One CPU, as data. Kernels take their tile sizes and special instructions from here alone."""

import functools
from dataclasses import dataclass

_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_NEON = frozenset({"neon"})

# LLVM's names for CPUs, with those of their features that kernels use.
_CPUS = {
    "x86_64": {
        "x86-64": frozenset({"sse2"}),
        "x86-64-v2 nehalem westmere silvermont goldmont tremont": _V2,
        "sandybridge ivybridge": _V2 | {"avx"},
        "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3": _V3,
        "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest": _V3 | {"avxvnni"},
        "x86-64-v4 skylake-avx512": _V4,
        "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake sapphirerapids "
        "emeraldrapids graniterapids znver4 znver5": _V4 | {"avx512vnni"},
    },
    "aarch64": {
        "generic cortex-a53 cortex-a57 cortex-a72": _NEON,
        "cortex-a55 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 "
        "apple-m1 apple-m2 apple-m3 apple-m4 oryon-1": _NEON | {"dotprod"},
    },
}


@dataclass(frozen=True)
class Target:
    triple: str
    # The CPU whose timings LLVM schedules for. Only `features` decide which instructions appear.
    cpu: str
    features: tuple[str, ...]
    # The bytes of a vector register, and how many registers there are. Any values give the same
    # results: LLVM splits a vector that is too wide for the CPU.
    vector_bytes: int
    registers: int

    @classmethod
    def of(cls, triple: str, cpu: str, features: frozenset[str]) -> "Target":
        width = 64 if features >= _V4 else 32 if "avx" in features else 16
        registers = 32 if features >= _V4 or "neon" in features else 16
        return cls(triple, cpu, tuple(sorted(features)), width, registers)

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def lanes(self) -> int:
        """The float32 numbers in a register."""
        return self.vector_bytes // 4

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.has("neon")

    def masks_stores(self, itemsize: int) -> bool:
        """Whether a masked store is quick. AMD's take twenty cycles before AVX-512."""
        is_quick = self.has("avx") and itemsize >= 4 and not self.cpu.startswith("znver")
        return is_quick or self.has("avx512bw")

    def has(self, feature: str) -> bool:
        return feature in self.features


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    known = _CPUS.get(_architecture(triple), {}).values()
    try:
        present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    except RuntimeError:  # LLVM cannot ask every system.
        present = set()
    if _architecture(triple) == "aarch64":
        present |= _NEON | ({"dotprod"} if "apple" in triple else set())
    # Whole levels only: a virtual machine may hide part of one.
    usable = frozenset().union(*(level for level in known if level <= present))
    return Target.of(triple, llvm.get_host_cpu_name(), usable)


def named(cpu: str, triple: str) -> Target:
    """Raises ValueError for a CPU that the architecture does not have."""
    table = _CPUS.get(_architecture(triple), {})
    for names, features in table.items():
        if cpu in names.split():
            return Target.of(triple, cpu, features)
    raise ValueError(f"cpu {cpu!r} is not one of {', '.join(' '.join(table).split())}")


def chosen(cpu: str) -> Target:
    """The host, or the CPU named. Raises ValueError if the host cannot run code for that."""
    if cpu in ("", host().cpu):
        return host()
    target = named(cpu, host().triple)
    if missing := sorted({*target.features} - {*host().features}):
        raise ValueError(f"this CPU cannot run code for {cpu}: it lacks {', '.join(missing)}")
    return target
