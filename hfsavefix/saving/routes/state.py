"""A save that is under way, and the steps that all routes share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

from torch import nn

from hfsavefix import bugs
from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.ranks.session import Session
from hfsavefix.saving.plan import completeness, dtypes
from hfsavefix.saving.request import Destination, SaveRequest
from hfsavefix.saving.roles import Roles
from hfsavefix.storage import verify
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.verify import Written


@dataclasses.dataclass(frozen=True)
class Save:
    """Holds a request, and what the ranks have agreed on for it."""

    request: SaveRequest
    roles: Roles
    destination: Destination
    is_live: bool = False  # upstream writes the model itself, so no twin is made

    @property
    def session(self) -> Session:
        return self.request.session

    @property
    def publishes(self) -> bool:
        return self.session.rank in self.roles.publishers

    @functools.cached_property
    def inventory(self) -> Inventory:
        request, source = self.request, self.request.source
        if isinstance(source, Inventory):
            listed = source
        else:
            listed = (
                inventories.without_twin(wrappers.bare(source)) if self.is_live else request.claim.inventory(source)
            )
            if listed.placeholders:
                raise verify.refuse(listed.placeholders)
            if request.options.merge_lora:
                from hfsavefix.saving.plan import merging

                return merging.merged(listed, dtype=request.options.dtype)
        if wrappers.has_adapter(listed.twin) and listed.stand_ins and not self.is_live:
            from hfsavefix.saving.plan import unfrozen

            unfrozen.mark(listed, self.changed_in_the_base(listed))
        return listed

    def changed_in_the_base(self, inventory: Inventory) -> set[str]:
        """Returns the parameters under an adapter that a load of its base would not give back."""
        from hfsavefix.saving.plan import absent, unfrozen

        assert inventory.twin is not None
        changed = unfrozen.trained(inventory, self.request.optimizer)
        if self.publishes:
            with bugs.optional("look for weights that are missing from the adapter's base"):
                changed |= unfrozen.names_of(inventory.twin, absent.from_the_base(inventory.twin))
        return changed

    def write(self, twin: nn.Module | None, state: Tensors | None) -> None:
        self.request.write(self.request, self.destination, twin, state)

    def write_live(self) -> None:
        assert self.request.write_live is not None
        self.request.write_live(self.request, self.destination)

    def inspect(self) -> Written:
        """Checks the files that another writer has written."""
        request, inventory, destination = self.request, self.inventory, self.destination
        if isinstance(destination, InPlace) and request.claim.is_split:
            verify.require_values(destination)
        may_be_empty = self.is_live and request.is_override
        written = verify.written_by_upstream(destination, inventory.shapes, may_be_empty)
        is_callers_choice = request.is_override or request.given is not None
        written.is_partial = is_callers_choice and completeness.is_partial(inventory, written)
        with contextlib.suppress(SaveError):  # an override's config.json need not be JSON
            self.finish_config(written.specs)
        return written

    def finish_config(self, specs: Mapping[str, Spec]) -> None:
        """Makes config.json agree with the tensors, and with the base's config after a merge."""
        folder, inventory = self.destination.path, self.inventory
        if inventory.base_folder and not self.request.is_override:
            from hfsavefix.saving.plan import base_settings

            base_settings.keep_the_bases_config(folder, inventory.twin, inventory.base_folder)
        dtypes.align_config(folder, inventory.twin, specs.values(), self.request.options.dtype or inventory.dtype)
