"""Errors that users see as a message, without a traceback."""

import errno
import os


class DrpipeError(Exception):
    """An expected failure, whose message is sufficient without a traceback."""

    exit_code = 1


class InputError(DrpipeError):
    """The user's input is wrong. The message names the cause and the fix."""

    exit_code = 2


class StorageError(DrpipeError):
    """An object store is unreachable or refuses a request. Not an OSError or an InputError,
    which callers record as an unreadable file."""


def make_printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def build_missing_path_error(path: str) -> InputError:
    return InputError(f"{make_printable(path)} does not exist. Check the path.")


def format_error(error: BaseException) -> str:
    if isinstance(error, DrpipeError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space and run the command again; finished work is kept."
    return f"{type(error).__name__}: {error}"
