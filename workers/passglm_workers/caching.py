"""A cached property that threads do not queue for."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Before Python 3.12 the standard one holds one lock for all instances, so tasks would take turns."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]
