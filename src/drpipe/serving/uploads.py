"""Reads a request's form into memory, within the limits. Nothing is written to disk."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from pydantic import PositiveInt, TypeAdapter, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from drpipe.grading.patients import EYES
from drpipe.spec import Spec

MIB = 2**20
UPLOAD_TIMEOUT_SECONDS = 120
MAX_FIELD_BYTES = 1024
FIELD_NAMES = ("images", "patient", "eyes", "explain")
_BOOLEAN = TypeAdapter(bool)


class Limits(Spec):
    max_files: PositiveInt = 64
    max_file_mb: PositiveInt = 50
    max_request_mb: PositiveInt = 128
    max_queue: PositiveInt = 32  # requests that are uploading, waiting or being graded


@dataclass(frozen=True)
class Upload:
    names: list[str]
    contents: list[bytes]
    eyes: list[str]  # "" where the request states none
    patient: str
    explain: bool


class _BoundedParser(MultiPartParser):
    spool_max_size = 0  # never roll over to a temporary file

    def __init__(self, request: Request, limits: Limits) -> None:
        super().__init__(
            request.headers,
            _stream_body(request, limits),
            max_files=float("inf"),  # its limit is a 400, not a 413
            max_fields=limits.max_files + len(FIELD_NAMES),
            max_part_size=MAX_FIELD_BYTES,
        )
        self.limits, self.file_count, self.part_size = limits, 0, 0
        self.is_complete = False

    def on_end(self) -> None:
        self.is_complete = True

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.part_size += end - start
        if self.part_size > self.limits.max_file_mb * MIB:
            raise HTTPException(
                413, f"File {self.file_count + 1} is over {self.limits.max_file_mb} MiB."
            )
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        super().on_part_end()
        self.part_size = 0
        self.file_count += isinstance(self.items[-1][1], UploadFile)
        if self.file_count > self.limits.max_files:
            raise HTTPException(413, f"The request has over {self.limits.max_files} files.")


def check_request_size(byte_count: int, limits: Limits) -> None:
    if byte_count > limits.max_request_mb * MIB:
        raise HTTPException(413, f"The request is over {limits.max_request_mb} MiB.")


async def _stream_body(request: Request, limits: Limits) -> AsyncGenerator[bytes, None]:
    byte_count = 0  # a chunked request has no Content-Length
    async for chunk in request.stream():
        check_request_size(byte_count := byte_count + len(chunk), limits)
        yield chunk


async def read_upload(request: Request, limits: Limits) -> Upload:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "Send multipart/form-data, with files named `images`.")
    parser = _BoundedParser(request, limits)
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            form = await parser.parse()
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {UPLOAD_TIMEOUT_SECONDS} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None
    except MultiPartException as error:
        raise HTTPException(400, error.message) from None
    try:
        if not parser.is_complete:  # the parser drops an unfinished file without an error
            raise HTTPException(400, "The multipart body ends before its closing boundary.")
        return _parse_form(form)
    finally:
        await form.close()


def _parse_form(form: FormData) -> Upload:
    if unknown := form.keys() - set(FIELD_NAMES):
        raise HTTPException(
            422, f"The field {min(unknown)!r} is unknown. The fields are {', '.join(FIELD_NAMES)}."
        )
    items = form.multi_items()
    files = [value for _, value in items if isinstance(value, UploadFile)]
    if not files or files != form.getlist("images"):
        raise HTTPException(422, "Send one or more files, all in the field `images`.")
    eyes = [eye.strip() for eye in ",".join(map(str, form.getlist("eyes"))).split(",")]
    if any(eyes) and (len(eyes) != len(files) or set(eyes) - {*EYES, ""}):
        raise HTTPException(
            422, f"`eyes` needs left, right or an empty value for each of the {len(files)} files."
        )
    if len(form.getlist("patient")) > 1:
        raise HTTPException(422, "`patient` takes one value. Send a request for each patient.")
    try:
        explain = _BOOLEAN.validate_python(form.get("explain") or False)
    except ValidationError:
        raise HTTPException(422, "`explain` must be true or false.") from None
    return Upload(
        names=[file.filename or "" for file in files],
        contents=[file.file.read() for file in files],
        eyes=eyes if any(eyes) else [""] * len(files),
        patient=str(form.get("patient", "")).strip(),
        explain=explain,
    )
