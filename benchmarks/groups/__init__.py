"""The workloads. Each module here defines a `GROUP`, and imports an engine only when it is used."""

import pkgutil
from importlib import import_module

from benchmarks.workload import Group

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> Group:
    return import_module(f"{__name__}.{name}").GROUP
