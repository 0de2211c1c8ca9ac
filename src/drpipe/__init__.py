"""Grade diabetic retinopathy from retinal photographs. Research software, not a medical device."""

from drpipe import models
from drpipe.api import (
    compare,
    embed,
    evaluate,
    ingest,
    load,
    read_catalog,
    read_predictions,
    sweep,
    train,
)
from drpipe.clinic import calibrate, forget, review
from drpipe.errors import DrpipeError, InputError
from drpipe.inference import predict, serve

__all__ = [
    "DrpipeError",
    "InputError",
    "calibrate",
    "compare",
    "embed",
    "evaluate",
    "forget",
    "ingest",
    "load",
    "models",
    "predict",
    "read_catalog",
    "read_predictions",
    "review",
    "serve",
    "sweep",
    "train",
]
