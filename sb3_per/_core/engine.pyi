import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

__test__: dict[str, str]  # Cython adds it

class Prioritization(enum.IntEnum):
    UNIFORM = 0
    PROPORTIONAL = 1
    RANK = 2
    LAP = 3

class Ending(enum.IntEnum):
    GOES_ON = 0
    TERMINATED = 1
    TIMED_OUT = 2
    CUT = 3

class Source(enum.IntEnum):
    ROLLOUTS = -1
    BULK_LOADS = -2

class Strategy(enum.IntEnum):
    FUTURE = 0
    FINAL = 1
    EPISODE = 2

class UnknownIndexError(ValueError, IndexError): ...

@final
class Tree:
    def __new__(cls, size: int = 1, keeps_maximum: bool = False, limit: int = 1) -> Self: ...
    def total(self) -> float: ...
    def read(self, slots: np.ndarray) -> np.ndarray: ...
    def write(self, slots: np.ndarray, values: np.ndarray) -> None: ...
    def find(self, prefix_sums: np.ndarray) -> np.ndarray: ...

@final
class PriorityRules:
    def __new__(
        cls,
        prioritization: Prioritization,
        alpha: float,
        epsilon: float,
        cap: float | None,
        normalize_weights: str | None,
        rewarded_share: float | None,
        reward_threshold: float,
    ) -> Self: ...
    @property
    def alpha(self) -> float: ...

@final
class Segment:
    path: str
    size: int
    n_frames: int
    def __new__(cls, path: str) -> Self: ...
    @property
    def live(self) -> int: ...

@final
class FrameLog:
    @property
    def n_blocks(self) -> int: ...
    def block(self, index: int) -> tuple[int, int, bytes | bytearray]: ...
    def restore_block(self, count: int, packing: int, data: bytes) -> None: ...

@final
class Ring:
    capacity: int
    count: int
    oldest: int
    evicted: int

@final
class Field:
    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    default: Any
    conform: Callable[[Any, int, str], np.ndarray]
    def __new__(cls, shape: tuple[int, ...], dtype: DTypeLike, conform: Callable[..., np.ndarray]) -> Self: ...

@final
class Layout:
    keys: tuple[Any, ...] | None
    observations: tuple[Field, ...]
    columns: tuple[Field, ...]
    reward: Field
    done: Field
    error: Field
    row_bytes: int
    def __new__(
        cls,
        keys: tuple[Any, ...] | None,
        observations: tuple[Field, ...],
        columns: tuple[Field, ...],
        reward: Field,
        done: Field,
        error: Field,
    ) -> Self: ...
    def endings(
        self, rows: int, done: Any, truncated: Any, timeouts: list[Any] | None, keep_timeouts: bool
    ) -> bytearray: ...

def info_values(infos: Any, rows: int, keys: tuple[str, ...]) -> list[list[Any] | None]: ...

@final
class Steps:
    count: int
    def __new__(
        cls,
        layout: Layout,
        count: int,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        endings: bytearray | np.ndarray,
        errors: Any,
        extras: Sequence[Any],
    ) -> Self: ...

@final
class Writer:
    logs: list[FrameLog]
    open_step: int

@final
class Stream:
    ring: Ring
    n_rewarded: int
    past_terminals: int
    def set_share(self, share: float) -> None: ...
    def frame_bytes_per_step(self) -> float: ...
    def writer(self, source: int) -> Writer: ...
    @property
    def first_index(self) -> int: ...
    @property
    def sources(self) -> list[int]: ...
    @property
    def rankings(self) -> list[tuple[np.ndarray, int]]: ...
    def begin_restore(self, count: int, evicted: int) -> None: ...
    def restore_rows(
        self,
        sources: np.ndarray,
        follows: np.ndarray,
        endings: np.ndarray,
        rewards: np.ndarray,
        priorities: np.ndarray,
        references: np.ndarray,
        columns: Sequence[np.ndarray],
    ) -> None: ...
    def finish_restore(self, rankings: list[tuple[np.ndarray, int]]) -> None: ...

@final
class Keeper:
    number: int
    scores: list[float]
    bar: float
    def __new__(
        cls,
        number: int,
        score_of: Callable[[Transitions, int], float] | None,
        bit_generator: np.random.BitGenerator | None,
        infos: list[Any] | None,
        pass_over: Callable[[Exception], None],
    ) -> Self: ...
    def restore(self, stream: Stream, scores: list[float], bar: float) -> None: ...

@final
class Shifter:
    def __new__(cls, shape: tuple[int, ...], most: int, bit_generator: np.random.BitGenerator) -> Self: ...
    def apply(self, images: np.ndarray, groups: np.ndarray) -> None: ...

@final
class Transitions:
    mean_age: float
    rewarded_share: float
    def __len__(self) -> int: ...
    def windows(
        self, n_steps: int, gamma: float, normalize: Callable[[np.ndarray], np.ndarray] | None
    ) -> tuple[Transitions, np.ndarray, np.ndarray]: ...
    def unfold(self, n_steps: int) -> tuple[Transitions, np.ndarray]: ...
    def fold(
        self, windows: np.ndarray, rewards: np.ndarray, dones: np.ndarray, gamma: float
    ) -> tuple[Transitions, np.ndarray, np.ndarray, np.ndarray]: ...
    def take(self, positions: np.ndarray) -> Transitions: ...
    def trail(self, key: int) -> np.ndarray: ...
    def observation(self, key: int, following: bool) -> np.ndarray: ...
    def states(self, key: int, are_following: np.ndarray) -> np.ndarray: ...
    def histories(self, length: int, pads_end: bool) -> tuple[Transitions, np.ndarray]: ...
    def observations(self, ends: Transitions, shifters: dict[Any, Shifter] | None = None) -> tuple[Any, Any]: ...
    def column(self, number: int) -> np.ndarray: ...
    def rewards(self) -> np.ndarray: ...
    def dones(self) -> np.ndarray: ...
    def identities(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
    def priorities(self) -> np.ndarray: ...
    def episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
    def edit(self, rewards: np.ndarray | None, columns: dict[int, np.ndarray]) -> None: ...
    def end_episodes(self, ending: Ending) -> None: ...
    def saved_references(self) -> np.ndarray: ...

@final
class Outliers:
    dominate: bool

@final
class Core:
    layout: Layout
    rules: PriorityRules
    streams: list[Stream]
    bit_generator: np.random.BitGenerator
    lacks_overlap: bool
    steps_until_review: int
    outliers: Outliers
    keepers: list[Keeper]
    def __new__(
        cls,
        layout: Layout,
        rules: PriorityRules,
        depths: Sequence[int],
        compress: bool,
        streams: Sequence[tuple[Any, int, float, int, int]],
        bit_generator: np.random.BitGenerator,
        keepers: Sequence[Keeper],
    ) -> Self: ...
    @property
    def count(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def largest_priority(self) -> float: ...
    def add(
        self, steps: Steps, targets: int | list[int], source: int | None = None, is_offered: bool = True
    ) -> bool: ...
    def offer_from(self, holder: Core, infos: dict[int, Any]) -> None: ...
    def seal(self, stream: int, source: int) -> None: ...
    def end_episodes(self, source: int | None = None, offers: bool = True) -> None: ...
    def draw(
        self, count: int, stream: int, uniform: bool, beta: float, length: int = 1, newest: int = 0
    ) -> Transitions: ...
    def neighbours(self, indices: np.ndarray, offset: int) -> np.ndarray: ...
    def probabilities(self, indices: np.ndarray, only_stream: int = -1) -> np.ndarray: ...
    def choose_goals(self, drawn: Transitions, strategy: Strategy, share: float) -> tuple[np.ndarray, Transitions]: ...
    def locate(self, indices: np.ndarray) -> Transitions: ...
    def next_episode(
        self, number: int, start: int, past: int, given: dict[int, int]
    ) -> tuple[Transitions, int] | None: ...
    def update(self, indices: Any, errors: Any) -> bool: ...
    def set_alpha(self, alpha: float) -> None: ...
    def survey(self, most: int) -> np.ndarray: ...

@final
class Watch:
    def __new__(
        cls,
        dicts: Iterable[dict[Any, Any]],
        instances: Iterable[object],
        classes: Iterable[type],
        probes: Iterable[Callable[[], object]],
    ) -> Self: ...
    def is_unchanged(self) -> bool: ...

def form_of(nested: object, tensor_type: type, leaves: list[Any]) -> tuple[object, ...]: ...
def is_running(name: str) -> bool: ...
def interleaved(images: Any) -> np.ndarray: ...
