"""Reports on modules and functions that `torch.compile` has compiled with tensorweld."""

from tensorweld.frontends.torch.recording import FallbackWarning
from tensorweld.frontends.torch.reports import profile, report

__all__ = ["FallbackWarning", "profile", "report"]


def __dir__() -> list[str]:
    return __all__
