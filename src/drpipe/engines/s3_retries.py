"""Retries of S3 requests during a run."""

import sys

# s3fs waits min(0.1 * 1.7**i, 15) s after attempt i, so 2 minutes in all.
ATTEMPT_COUNT = 16


def is_s3_in_use() -> bool:
    return "s3fs" in sys.modules


def _is_outage(error: Exception) -> bool:
    from botocore.exceptions import ClientError, ConnectTimeoutError, EndpointConnectionError

    if isinstance(error, ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"] in (500, 502, 503, 504)
    return isinstance(error, ConnectTimeoutError | EndpointConnectionError)


def extend_s3_retries() -> None:
    """For every client of this process. By default a refused connection fails within a second,
    which suits the first check of an endpoint, but not a restart of the server."""
    import s3fs

    s3fs.S3FileSystem.retries = ATTEMPT_COUNT
    s3fs.set_custom_error_handler(_is_outage)
