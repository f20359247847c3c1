"""Old pickles name the module that their class was in. This keeps those names importable."""

import importlib
import sys
from types import ModuleType

# Each module that a release had and that has moved, and where its classes are now.
_MOVED = {
    "jaxops.batching.packed": "jaxops.batching.packing.api",
    "jaxops.batching.padded": "jaxops.batching.padding",
    "jaxops.batching.planning": "jaxops.batching.packing.placement",
    "jaxops.batching.stats": "jaxops.batching.serving.stats",
    "jaxops.dispatch.inspection": "jaxops.explain",
    "jaxops.fusion.drawing": "jaxops.fusion.report",
    "jaxops.text.batch": "jaxops.text.types",
    "jaxops.text.encoding": "jaxops.text.types",
}


class _MovedModule(ModuleType):
    """Imports the new module only when a class is asked for."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that go through `sys.modules` ask for these.
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def register_moved_modules() -> None:
    for name in _MOVED:
        sys.modules.setdefault(name, _MovedModule(name))
