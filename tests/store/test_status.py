"""The counts and text of `nrsim status`."""

import nrsim
from tests.store.toy import ToyWorkload, get_partition_path, initialize_toy_run, write_estimates


def test_status_counts_progress_failures_and_damage(tmp_path):
    run_directory = initialize_toy_run(tmp_path, batch_size=5)
    run_directory.record_replication_counts({"A": 20, "B": 20})
    workload = ToyWorkload(fails=lambda _, index, method: index in (6, 11) and method == "fancy")
    write_estimates(run_directory, "A", 12, workload)
    write_estimates(run_directory, "B", 20)
    get_partition_path(run_directory, "B", 5).write_bytes(b"")

    status = nrsim.status(tmp_path)
    counts = [(scenario.done, scenario.missing, scenario.failed) for scenario in status.scenarios]
    assert counts == [(12, 8, 2), (15, 5, 0)]
    assert "fancy, replication 6: no respondents" in str(status)
    assert "001-b/0000000005.parquet" in str(status)
    assert "Unfinished, and no driver is alive" in str(status)
    assert "--reps 20" in str(status)

    write_estimates(run_directory, "A", 20)
    write_estimates(run_directory, "B", 20)
    assert "Finished" in str(nrsim.status(tmp_path))
