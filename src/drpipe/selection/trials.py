"""Finished trials, stored so that an interrupted search never repeats one."""

import hashlib
import json
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from upath import UPath

from drpipe.compute import Config
from drpipe.spec import compute_digest
from drpipe.storage import list_children, write_atomic, write_json

PHOTOGRAPHS_FILE = "photographs.txt"


class Sampler(Protocol):
    max_pending: float  # limit on proposals whose score has not been passed to `observe`

    def propose(self) -> Config | None: ...

    def observe(self, score: float) -> None:
        """Takes the score of the oldest pending proposal."""


@dataclass(frozen=True)
class TrialStore:
    directory: UPath

    def get_path(self, config: Config, suffix: str) -> UPath:
        return self.directory / f"{compute_digest(config)}{suffix}"

    def write_photographs(self, hashes: Iterable[str]) -> None:
        """Record the content hashes of the trials' training photographs, for pruning."""
        lines = sorted(set(hashes))
        write_atomic(
            self.directory / PHOTOGRAPHS_FILE, "\n".join([*lines, compute_digest(lines)]).encode()
        )

    def read_photographs(self) -> set[str] | None:
        """None if the record is missing or fails its checksum. The next run writes it again."""
        with suppress(FileNotFoundError, ValueError):
            *lines, checksum = (self.directory / PHOTOGRAPHS_FILE).read_text().splitlines()
            if checksum == compute_digest(lines):
                return set(lines)
        return None

    def write_result(
        self, config: Config, score: float, artifact: bytes, start_time: float
    ) -> dict[str, Any]:
        """Called by the trial: stores `artifact`, and returns the result to report."""
        write_atomic(self.get_path(config, ".artifact"), artifact)
        checksum = hashlib.sha256(artifact).hexdigest()
        return {"score": score, "seconds": time.monotonic() - start_time, "checksum": checksum}

    def read_artifact(self, config: Config) -> bytes:
        return self.get_path(config, ".artifact").read_bytes()

    def write_record(self, config: Config, result: dict[str, Any]) -> dict[str, Any]:
        keys = result.keys() & {"score", "seconds", "checksum", "summary"}
        record = {"config": config} | {key: result[key] for key in keys}
        write_json(self.get_path(config, ".json"), record | {"seal": compute_digest(record)})
        return record

    def read_records(self) -> dict[str, dict[str, Any]]:
        """Records by their configuration's digest. A damaged one is left out, to be run again."""
        records = {}
        for path in list_children(self.directory, ".json"):
            with suppress(ValueError, KeyError, FileNotFoundError):
                record = json.loads(path.read_bytes())
                if record.pop("seal") == compute_digest(record):
                    checksum = hashlib.sha256(self.read_artifact(record["config"])).hexdigest()
                    if checksum == record["checksum"]:
                        records[compute_digest(record["config"])] = record
        return records


class TrialScheduler:
    """Proposes a sampler's configurations within a budget, replaying those already finished.

    The sampler gets each score at a fixed point in the sequence, so its proposals depend neither on
    the number of workers nor on the order in which trials finish."""

    def __init__(
        self,
        store: TrialStore,
        sampler: Sampler,
        advance: Callable[[int], None],
        trial_count: int,
        budget_seconds: float | None = None,
    ) -> None:
        self.store, self.sampler, self.advance = store, sampler, advance
        self.remaining_count, self.budget_seconds = trial_count, budget_seconds
        self.stored_records = store.read_records()
        self.records: dict[str, dict[str, Any]] = {}
        self.proposed_keys: list[str] = []
        self.pending_keys: deque[str] = deque()
        self.deadline: float | None = None
        self.is_exhausted = False
        self.next_config = self._propose_new_config()

    def _propose_new_config(self) -> Config | None:
        while self.remaining_count > 0:
            if len(self.pending_keys) >= self.sampler.max_pending:
                if self.pending_keys[0] not in self.records:
                    return None
                self.sampler.observe(self.records[self.pending_keys.popleft()]["score"])
            if (config := self.sampler.propose()) is None:
                break
            self.remaining_count -= 1
            self.pending_keys.append(key := compute_digest(config))
            if key in self.proposed_keys:
                self.advance(1)
                continue
            self.proposed_keys.append(key)
            if key not in self.stored_records:
                return config
            self._add_record(self.stored_records[key])
        self.is_exhausted = True
        return None

    def _add_record(self, record: dict[str, Any]) -> None:
        self.records[compute_digest(record["config"])] = record
        self.advance(1)

    def ask(self) -> Config | None:
        if self.budget_seconds and not self.deadline:  # the budget excludes the engine's start-up
            self.deadline = time.monotonic() + self.budget_seconds
        elif self.deadline and time.monotonic() > self.deadline:
            self.remaining_count = 0
        config, self.next_config = self.next_config, None
        return self._propose_new_config() if config is None else config

    def step(self, config: Config, result: dict[str, Any]) -> None:
        pass

    def tell(self, config: Config, result: dict[str, Any]) -> None:
        self._add_record(self.store.write_record(config, result))

    def rank_records(self) -> list[dict[str, Any]]:
        """Best first; ties go by the order of proposal, not of finishing."""
        records = (self.records[key] for key in self.proposed_keys)
        return sorted(records, key=lambda record: -record["score"])
