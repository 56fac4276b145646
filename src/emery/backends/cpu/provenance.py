"""Track which source nodes each step computes, for profiles and error messages.

A node that is lowered to a view has no step, so it is attributed to the first step that reads it.
"""

from dataclasses import dataclass

from emery.base.locks import cached_property
from emery.base.toposort import topological_order


@dataclass(eq=False)
class Provenance:
    """The origins of a group of nodes, and the provenance of the views that the group reads."""

    views: list["Provenance"]
    own: list[str]
    is_attributed: bool = False  # Whether a step names them already.

    @cached_property
    def origins(self) -> tuple[str, ...]:
        """All the origins without repeats, those of the views first."""
        chain = topological_order([self], lambda item: item.views) if self.views else [self]
        return tuple(dict.fromkeys(origin for item in chain for origin in item.own))
