"""What a compilation did: its kernels and the boundaries between them, as text, JSON or HTML."""

from tensorweld.report.fusion_report import FusionReport
from tensorweld.report.records import Boundary, KernelReport, ValueRef, Verification

__all__ = ["Boundary", "FusionReport", "KernelReport", "ValueRef", "Verification"]
