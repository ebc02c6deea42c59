"""The store as its users meet it: checked calls, one lock, and the compiled core behind it."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import BinaryIO

from sb3_per._store import footprint, stats
from sb3_per._store.adding import Adding
from sb3_per._store.assigning import Assigning
from sb3_per._store.base import Fill
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.files.saved import Contents, Label, SavedStore, write_file
from sb3_per._store.files.streams import pack_streams, unpack_streams
from sb3_per._store.goals import ASSIGNABLE
from sb3_per._store.options import parse_option
from sb3_per._store.sampling import Sampling

__all__ = ["Fill", "Store"]


class Store(Adding, Sampling, Assigning):
    """Transitions, their priorities and their options. Each method is atomic; hold ``lock`` to join several.

    Each base class has one job, and none calls another. They are bases and not parts, so that no call of a hot path
    has to be handed on. This class adds what concerns the store as a whole: its figures and its files.

    The buffer's methods of the same names document the arguments. One that is typed ``object`` is checked here.
    """

    def stats(self) -> dict[str, float]:
        """Return figures about the stored transitions and about the last batch."""
        with self.lock:
            figures = {
                "alpha": self.alpha,
                "beta": self.beta,
                "n_transitions": self.n_transitions,
                "nbytes": self.nbytes,
            }
            if self._files:
                figures["disk_bytes"] = self.disk_bytes
            figures |= stats.stored_stats(self._core, self.router.names)
            if self._last_draw is not None:
                figures |= stats.batch_stats(self._last_draw, self.router.names)
            return figures

    def _contents(self) -> Contents:
        generators = {"generator": self._core.bit_generator}
        if self.shifts.shifters:
            generators["shift_generator"] = self.shifts.bit_generator
        if self.router.keeping:
            generators["reservoir_generator"] = self._reservoir_generator
        return Contents(self._core, self._exponents, self.infos, self.goal_evidence, generators)

    def save(self, file: BinaryIO, label: Label) -> None:
        """Write the whole store to an open file."""
        with self.lock:
            nbytes = self.nbytes + self.disk_bytes
            if isinstance(file, io.BytesIO):
                footprint.check_room_for_file(nbytes)
            write_file(file, label, self.blueprint, self._contents(), nbytes)

    @classmethod
    def load(cls, saved: SavedStore, replacements: Mapping[str, object]) -> Store:
        """Build a store from a file, with some settings replaced.

        A ``directory`` among the replacements is made. The file's own is used only if it exists.
        """
        blueprint = saved.adapted_blueprint(replacements)
        with saved.reporting_damage():
            store = cls(blueprint, saved.first_counters)
            count, file_bytes = saved.size()
            store._footprint.check_room_to_open(count, file_bytes)
            saved.fill(store._contents())
        store.assign("keep", replacements.get("keep", {}))  # first, since ending episodes offers them
        if blueprint.n_envs != saved.blueprint.n_envs:
            store.end_episodes()
        for name in (*SCHEDULED, *ASSIGNABLE):
            if name in replacements:
                store._replace_saved(name, replacements[name])
        store.is_newly_loaded = True
        store.was_loaded = True
        store.has_outside_data = True
        return store

    def _replace_saved(self, name: str, value: object) -> None:
        if name in SCHEDULED and callable(value):
            # If it is the function that was saved, the value in force stays, and so does the next draw.
            setattr(self.options, name, parse_option(name, value))
            self._exponents.move(self._core, self._exponents.progress_remaining)
        else:
            self.assign(name, value)

    def unpickle_infos(self) -> None:
        """Get back the objects in a loaded store's infos. This runs code, so it is for pickles and checkpoints."""
        with self.lock:
            if self.infos is not None:
                self.infos.unpickle()

    def packed(self) -> bytes:
        """Return the transitions alone, for ``unpack`` of a store with the same blueprint."""
        with self.lock:
            return pack_streams(self._core)

    def unpack(self, data: bytes) -> None:
        """Replace the stored transitions with those that ``packed`` returned."""
        with self.lock:
            self._start_empty(self._core.rules, self._core.bit_generator, [0] * len(self.capacities))
            unpack_streams(data, self._core)
