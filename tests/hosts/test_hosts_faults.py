"""Faults in each stage of a run on several hosts. It ends with the model of one host, once."""

import time
from datetime import UTC, datetime, timedelta

from .cluster import WORKERS
from .watching import BUCKET, DATA_URL, MANIFEST, WORKER_STAGES, wait_until

PARTITION_SECONDS = 30


def test_a_schedule_continues_after_the_prefect_server_and_the_driver_crash(
    bench, cluster, spy, reference_workspace
):
    workspace, now = f"{BUCKET}/scheduled", datetime.now(UTC)
    options = *bench.recipe_options, "--cron", "0 0 1 1 *", "--work-pool", "drpipe"
    wait_until(lambda: cluster.post_to_prefect("work_pools/filter"), "the work pool")
    run = cluster.start_command("schedule", DATA_URL, *options, "--workspace", workspace)
    [retrain] = [row for row in run.wait_for_result()["deployments"] if row["flow"] == "retrain"]

    def list_due_runs(state_name):
        return cluster.post_to_prefect(
            "flow_runs/filter",
            deployments={"id": {"any_": [retrain["id"]]}},
            flow_runs={
                "state": {"name": {"any_": [state_name]}},
                "expected_start_time": {"before_": now.isoformat()},
            },
        )

    def schedule_missed_runs(first_year, last_year):
        start, end = (now + timedelta(days=365.25 * year) for year in (first_year, last_year))
        period = {"start_time": start.isoformat(), "end_time": end.isoformat()}
        cluster.post_to_prefect(f"deployments/{retrain['id']}/schedule", min_runs=3, **period)

    trap = spy.set_trap(MANIFEST)
    schedule_missed_runs(-3, 0)
    wait_until(trap.get_caught_write, "the first run to register")
    assert len(list_due_runs("Skipped")) == 2  # although they were waiting for the slot
    [crashed] = list_due_runs("Running")

    cluster.crash_host("driver")
    (server := cluster.services["control", "prefect"]).kill()
    server.start()
    wait_until(server.is_ready, "the Prefect server")
    # This fails if the restart lost the lease. It also shortens the lease from 300 s.
    lease = crashed["state"]["state_details"]["deployment_concurrency_lease_id"]
    cluster.post_to_prefect(f"v2/concurrency_limits/leases/{lease}/renew", lease_duration=60)
    cluster.start_hosts("driver")
    schedule_missed_runs(-6, -3)
    wait_until(lambda: list_due_runs("Completed"), "the second run")
    assert len(list_due_runs("Skipped")) == 4
    bench.assert_one_version(workspace, bench.predict(reference_workspace))


def test_a_run_resumes_after_its_driver_is_killed_in_each_stage(
    bench, spy, network_predictions, start_training
):
    """The test above kills it while it registers."""
    workspace = f"{BUCKET}/driver"
    for pattern in WORKER_STAGES:
        trap = spy.set_trap(pattern)
        (run := start_training(workspace)).wait_for_trap(trap)
        run.kill()
        trap.release()
    assert start_training(workspace).wait_for_result()["computed"] == {
        "preprocess": 0,
        "features": 0,
    }
    bench.assert_one_version(workspace, network_predictions)


def test_a_run_survives_a_crashed_host_and_a_cut_link_in_each_stage(
    bench, cluster, spy, network_predictions, start_training
):
    run = start_training(workspace := f"{BUCKET}/workers")
    for trap in spy.block_each_stage(run, WORKER_STAGES):
        crashed = trap.get_caught_write().writer
        [isolated] = WORKERS - {crashed}
        cluster.hosts[isolated].cut_link()
        deadline = time.monotonic() + PARTITION_SECONDS
        try:
            cluster.crash_host(crashed)
            cluster.start_hosts(crashed, wait=False)
            time.sleep(max(0, deadline - time.monotonic()))
        finally:
            cluster.hosts[isolated].restore_link()
    run.wait_for_result()
    bench.assert_one_version(workspace, network_predictions)
