"""A server and three device processes in network namespaces, with delay, jitter and loss between them."""

import pytest

from tests.network_namespaces import can_create_namespaces, start_sums
from tests.remote_processes import ProcessGroup
from tests.remote_sums import read_records


@pytest.mark.needs("iproute2", "vde-switch", "vde-wirefilter")
def test_sums_reach_minus_30_db_over_a_link_with_delay_and_loss(tmp_path):
    """Lock-step time ignores the link's delay, so `latency_s` includes it."""
    if not can_create_namespaces():
        pytest.skip("this user cannot create network namespaces with tap devices")
    bench = {"devices": 3, "carrier_hz": 915e6, "clock": "measured", "latency_s": 0.045, "mirrors": {"count": 2}}
    with ProcessGroup(tmp_path) as processes:
        start_sums(processes, bench, ["--lock-step"], (10, 5, 0.5), [2, 50_000, "--long-timeouts"])
        for name in ("server", "device-0", "device-1", "device-2"):
            processes.wait_for_exit(name)
        records = read_records(processes.read_log("server"))
    assert [record["participants"] for record in records] == [3, 3]
    assert max(record["nmse_db"] for record in records) < -30
