"""The request and the responses, as the OpenAPI document describes them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from drpipe.imaging.pixels import MAX_PIXELS
from drpipe.serving.uploads import UPLOAD_TIMEOUT_SECONDS, Limits


class ImageResult(BaseModel):
    """A row of `predict --out`. It also has `grade`, `score`, `p_referable`, `p_0`, `p_1` and so
    on, which take a prefix, as in `dr.grade`, if there are several models."""

    model_config = ConfigDict(extra="allow")

    image: str = Field(description="The file's name, as it was sent.")
    status: Literal["graded", "ungradable", "unreadable"]
    reason: str
    referable: bool | None
    flags: str
    patient: str
    eye: Literal["left", "right", ""]
    patient_referable: bool | None


class PatientResult(BaseModel):
    """A row of `predict --patients`. It also has `grade`, `left_grade` and `right_grade`, which
    take a prefix if there are several models."""

    model_config = ConfigDict(extra="allow")

    patient: str
    action: Literal["refer", "photograph again", "routine"]
    status: Literal["graded", "incomplete"]
    reason: str
    referable: bool | None
    p_referable: float | None


class GradeResult(BaseModel):
    model: str = Field(description="The versions that graded every image.", examples=["dr:3"])
    images: list[ImageResult] = Field(description="In the order of the request's files.")
    patients: list[PatientResult] = Field(description="Most urgent first.")
    grade_names: dict[str, list[str]] = Field(description="For each column of grades.")
    warnings: list[str]


class Health(BaseModel):
    status: Literal["ok", "stale"] = Field(description="`stale` if an alias cannot be followed.")
    model: str


class ErrorDetail(BaseModel):
    detail: str


def describe_request(limits: Limits) -> dict[str, Any]:
    """The endpoint parses its own body, so FastAPI cannot derive this schema."""
    properties = {
        "images": {
            "type": "array",
            "items": {"type": "string", "format": "binary"},
            "maxItems": limits.max_files,
            "description": f"Photographs, each of up to {limits.max_file_mb} MiB. One that is "
            f"damaged or has over {MAX_PIXELS:,} pixels gets the status `unreadable`.",
        },
        "patient": {
            "type": "string",
            "default": "",
            "description": "The patient of every image. By default, from the file names. DICOM "
            "tags take precedence over both.",
        },
        "eyes": {
            "type": "string",
            "default": "",
            "description": "`left`, `right` or nothing for each image, separated by commas.",
        },
        "explain": {
            "type": "boolean",
            "default": False,
            "description": "Add `thumbnail` and `heat_map` to each image, as data URLs.",
        },
    }
    schema = {"type": "object", "required": ["images"], "properties": properties}
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


def describe_responses(limits: Limits) -> dict[int | str, dict[str, Any]]:
    errors = {
        400: "The multipart body is malformed.",
        401: "The bearer token is missing or wrong.",
        408: f"The upload took over {UPLOAD_TIMEOUT_SECONDS} s.",
        413: f"Over {limits.max_files} files, {limits.max_file_mb} MiB in a file, or "
        f"{limits.max_request_mb} MiB in all.",
        415: "The body is not multipart/form-data.",
        422: "A field is missing, unknown or invalid.",
        429: f"{limits.max_queue} requests are already in progress or waiting.",
    }
    responses: dict[int | str, dict[str, Any]] = {200: {"model": GradeResult}}
    for code, description in errors.items():
        responses[code] = {"model": ErrorDetail, "description": description}
    return responses
