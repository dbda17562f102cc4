"""What the schedules need to know about a processor."""

from dataclasses import dataclass, field, replace

from tensorweld.ir.dtype import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """LLVM's list, such as "+avx2,+fma,-avx512f"."""
    is_far: bool = field(default=False, kw_only=True)
    """Whether code and its constants may be linked more than 2 GB apart."""
    imitates: tuple[str, ...] = field(default=(), kw_only=True)
    """Product instructions that schedules count on, and that plain vectors stand in for."""

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    def without(self, *features: str) -> "Target":
        kept = (x for x in self.features.split(",") if x[1:] not in features)
        return replace(self, features=",".join(kept))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    @property
    def multiplies_by_lane(self) -> bool:
        """By any one lane of a register, so that one load serves a row for several steps."""
        return not self.is_x86

    def has_quick_gathers(self, dtype: DType) -> bool:
        """Before AVX-512, AMD's are slower than a load for each lane. Only AMD has SSE4a.

        There are none of narrow elements, and LLVM can take minutes over its branches for those.
        """
        is_quick = self.has("avx512bw") or (self.has("avx2") and not self.has("sse4a"))
        return is_quick and dtype.itemsize >= 4

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.has("avx512bw") or not self.is_x86 else 16

    def lanes(self, dtype: DType) -> int:
        """Elements in a register, narrow types counting as 32 bits."""
        return self.vector_bytes // max(dtype.itemsize, 4)


AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c")
AVX512 = Target(
    "x86_64-unknown-linux-gnu", "skylake-avx512", f"{AVX2.features},+avx512f,+avx512bw,+avx512vl"
)
NEON = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
