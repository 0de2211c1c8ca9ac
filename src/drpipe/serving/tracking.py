"""Keeps the loaded models in step with their aliases."""

import logging
import threading
import time

import numpy as np
from upath import UPath

from drpipe.errors import format_error
from drpipe.grading.predictor import BasePredictor
from drpipe.imaging.synthetic import draw_fundus
from drpipe.registry.archive import SUFFIX
from drpipe.registry.loading import References, list_references, load_predictor
from drpipe.registry.versions import resolve_version

RETRY_SECONDS = 10  # between attempts to load versions that failed to load
log = logging.getLogger("drpipe")


class AliasTracker:
    def __init__(self, workspace: UPath, models: References) -> None:
        self._workspace, self._references = workspace, list_references(models)
        self._lock = threading.Lock()
        self._failed_versions: list[str] = []
        self._retry_time = 0.0
        self.error = ""  # why `predictor` is stale, if it is
        self._versions = self._resolve_versions()
        self.predictor = self._load_predictor(self._versions)

    def _resolve_versions(self) -> list[str]:
        """Without duplicates: a promotion can make two aliases name one version."""
        versions = (
            name if name.endswith(SUFFIX) else str(resolve_version(self._workspace, name))
            for name in self._references
        )
        return list(dict.fromkeys(versions))

    def _load_predictor(self, versions: list[str]) -> BasePredictor:
        predictor = load_predictor(self._workspace, versions)
        # Builds the networks, so that a model which cannot run never replaces one that can.
        predictor.predict(draw_fundus(0, np.random.default_rng(0))[0])
        return predictor

    def resolve_predictor(self) -> BasePredictor:
        """The versions that the aliases name now, or the loaded ones if those cannot be loaded."""
        with self._lock:
            try:
                self._update_predictor()
            except Exception as error:  # a registry or model failure must not fail the request
                if (message := format_error(error)) != self.error:
                    log.warning("Still serving %s. %s", self.predictor.title, message)
                self.error = message
            return self.predictor

    def _update_predictor(self) -> None:
        versions = self._resolve_versions()
        if versions != self._versions:
            if versions == self._failed_versions and time.monotonic() < self._retry_time:
                return
            self._failed_versions, self._retry_time = versions, time.monotonic() + RETRY_SECONDS
            self.predictor = self._load_predictor(versions)
            self._versions, self._failed_versions = versions, []
            log.info("Now serving %s.", self.predictor.title)
        self.error = ""
