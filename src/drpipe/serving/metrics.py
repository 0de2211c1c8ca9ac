"""Prometheus metrics. No label holds a file name or a patient."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)

from drpipe.serving.tracking import AliasTracker
from drpipe.serving.workers import WorkerPool


class Metrics:
    def __init__(self, tracker: AliasTracker, pool: WorkerPool) -> None:
        self._tracker, self._registry = tracker, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "drpipe", "registry": self._registry}
        self._requests = Counter("requests", "Requests to /v1/grade.", ["code"], **common)
        self._latency = Histogram("request_seconds", "Latency of successful requests.", **common)
        self._images = Counter("images", "Images by status.", ["model", "status"], **common)
        self._flags = Counter("flags", "Images with a flag.", ["model", "flag"], **common)
        self._patients = Counter("patients", "Patients by action.", ["model", "action"], **common)
        self._model = Info("model", "The loaded versions.", **common)
        stale = Gauge("model_stale", "1 if an alias cannot be followed.", **common)
        stale.set_function(lambda: bool(tracker.error))
        queue_length = Gauge("queue_length", "Requests in progress or waiting.", **common)
        queue_length.set_function(lambda: pool.queue_length)

    @contextmanager
    def record_request(self) -> Iterator[None]:
        start_time, code = time.perf_counter(), 500
        try:
            yield
            code = 200
            self._latency.observe(time.perf_counter() - start_time)
        except HTTPException as error:
            code = error.status_code
            raise
        finally:
            self._requests.labels(code).inc()

    def record_result(self, result: dict[str, Any]) -> None:
        for image in result["images"]:
            self._images.labels(result["model"], image["status"]).inc()
            for flag in filter(None, image["flags"].split(";")):
                self._flags.labels(result["model"], flag).inc()
        for patient in result["patients"]:
            self._patients.labels(result["model"], patient["action"]).inc()

    def render_text(self) -> bytes:
        self._model.info({"model": self._tracker.resolve_predictor().title})
        return generate_latest(self._registry)
