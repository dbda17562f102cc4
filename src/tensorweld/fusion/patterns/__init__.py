"""Names for fused kernels. A name describes a kernel, and plays no part in making it."""

from tensorweld.fusion.patterns.names import FusionPattern, name_patterns, register_pattern

__all__ = ["FusionPattern", "name_patterns", "register_pattern"]
