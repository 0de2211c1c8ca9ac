"""What runs in the embedded Prefect server's process. `prefect_server` starts it."""

import fcntl
import os
import signal
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from upath import UPath

from drpipe.engines.prefect_server import LOCK_FD_VARIABLE, SHUTDOWN_SECONDS, USERS_LOCK
from drpipe.garbage import raise_gc_thresholds
from drpipe.storage import write_atomic
from drpipe.user_cache import create_cache_directory

# Whatever a page or an artifact links to, the browser fetches nothing from another host.
CONTENT_SECURITY_POLICY = (
    b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
)
ABANDONED_MESSAGE = (
    "The run was killed, or its machine stopped. Run it again; finished work is kept."
)
App = Callable[[Any, Any, Any], Awaitable[None]]


def _stop_when_unused(home: Path) -> None:
    """For when the last command was killed, and could not stop the server itself."""
    with (home / USERS_LOCK).open("a") as users_lock:
        fcntl.flock(users_lock, fcntl.LOCK_EX)
        os.close(int(os.environ[LOCK_FD_VARIABLE]))  # new commands wait, then start a server
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SHUTDOWN_SECONDS)
        os._exit(1)


def _serialize_database(database: Path) -> bytes:
    with closing(sqlite3.connect(database)) as connection:
        return connection.serialize()


def _is_intact(database: Path) -> bool:
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        return bool(connection.execute("pragma quick_check").fetchone() == ("ok",))
    return False


async def _migrate_database(home: Path, template: Path) -> None:
    """Migrating takes longer than the rest of the start, so it is done once for each user."""
    from prefect.server.database import provide_database_interface

    database, marker = home / "prefect.db", home / f"migrated-{version('prefect')}"
    is_new = not database.exists()
    if is_new and template.exists() and _is_intact(template):
        write_atomic(UPath(database), template.read_bytes())
    elif is_new or not marker.exists():
        database.touch()  # SQLite would create it with mode 644, which a group cannot write
        await provide_database_interface().create_db()
        if is_new:
            write_atomic(UPath(template), _serialize_database(database))
    marker.touch()


async def _close_abandoned_runs() -> None:
    """Runs keep their server running, so none can be active when it starts."""
    from prefect.server import models
    from prefect.server.database import provide_database_interface
    from prefect.server.schemas import filters, states

    active = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    # SQLite fails a read transaction that upgrades while Prefect's services write, so lock first.
    database = provide_database_interface()
    async with database.session_context(begin_transaction=True, with_for_update=True) as session:
        run_filter = filters.FlowRunFilter.model_validate(active)
        runs: Any = models.flow_runs  # its decorators confuse mypy
        for run in await runs.read_flow_runs(session, flow_run_filter=run_filter):
            crashed: states.State = states.Crashed(message=ABANDONED_MESSAGE)
            await runs.set_flow_run_state(session, run.id, crashed, force=True)


def _add_security_policy(app: App) -> App:
    header = b"content-security-policy", CONTENT_SECURITY_POLICY

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], header]
            await send(message)

        await app(scope, receive, send_with_policy)

    return serve


def create_app() -> App:
    home = Path(os.environ["PREFECT_HOME"])
    threading.Thread(target=_stop_when_unused, args=[home], daemon=True).start()
    # For an empty database and the UI's files.
    shared_directory = create_cache_directory(f"prefect-{version('prefect')}") or home
    os.environ["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(shared_directory / "ui")
    os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
    raise_gc_thresholds()
    # uvicorn's handler would wait for these imports, which take seconds and change nothing.
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    from prefect.server.api import collections
    from prefect.server.api.server import create_app

    signal.signal(signal.SIGTERM, handler)
    # The work pools page has the server fetch these from GitHub. Without, it uses its own copies.
    collections.KNOWN_VIEWS.update(dict.fromkeys(collections.KNOWN_VIEWS, ""))
    app = create_app(final=True)
    services = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[None]:
        await _migrate_database(home, shared_directory / "empty.db")
        async with services(app):
            await _close_abandoned_runs()
            yield

    app.router.lifespan_context = lifespan
    return _add_security_policy(app)
