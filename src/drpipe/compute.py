"""The stages' interface to a cluster. `drpipe.engines` implements it with Dask and Ray Tune."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")
Config = dict[str, Any]
# Given a configuration and the data that all trials share, yields a "score" at every step.
Trial = Callable[[Config, Any], Iterator[dict[str, float]]]


class DataParallelism(NamedTuple):
    """The limits within which several workers can share each batch of a trial."""

    max_workers: int
    cpu_part_count: int  # fixed parts of a batch on a CPU; a worker computes at least one


class Proposer(Protocol):
    is_exhausted: bool

    def ask(self) -> Config | None:
        """The next configuration to try. None if it `is_exhausted`, or is waiting for a result."""

    def step(self, config: Config, result: dict[str, Any]) -> None:
        """A trial has yielded a result."""

    def tell(self, config: Config, result: dict[str, Any]) -> None:
        """A trial has ended; this was its last result."""


class Compute(Protocol):
    @property
    def precision(self) -> str:
        """The floating-point format in which the workers run networks."""

    @property
    def has_gpu(self) -> bool: ...

    def count_workers(self, *, gpu: bool = False) -> int:
        """How many batches `map` runs at once."""

    def map(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch], *, gpu: bool = False
    ) -> Iterator[Result]:
        """Results as they finish. With `gpu`, on workers that have one, if any do."""

    def tune(
        self,
        trial: Trial,
        shared: Any,
        proposer: Proposer,
        *,
        network: bool = False,
        memory_bytes: int = 0,
        parallelism: DataParallelism | None = None,
    ) -> None:
        """Run every proposed trial, or raise. Network trials get a GPU, or a whole node. Others
        get a core, and run as many at once as `memory_bytes` for each allows.

        With `parallelism`, `proposer` has one configuration, and several workers may run it in
        one torch process group. Only rank 0's results count."""


class InlineCompute:
    """Does the work in this process, as a trial must that runs several stages itself."""

    has_gpu = False  # only planning asks, which precedes every trial

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def count_workers(self, *, gpu: bool = False) -> int:
        return 1

    def map(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch], *, gpu: bool = False
    ) -> Iterator[Result]:
        return map(function, batches)

    def tune(self, trial: Trial, shared: Any, proposer: Proposer, **resources: Any) -> None:
        while (config := proposer.ask()) is not None:
            for result in trial(config, shared):
                proposer.step(config, result)
            proposer.tell(config, result)
