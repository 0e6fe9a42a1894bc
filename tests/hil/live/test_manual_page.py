from pathlib import Path

from hil.bench.settings import load_bench


def test_manual_commands_run(run_manual_page, capsys):
    run_manual_page("docs/live.md")
    assert "Suggested values of carrier_hz: 2447e6" in capsys.readouterr().out
    assert Path("scan.html").exists()
    assert [round(fault.every_s, 3) for fault in load_bench("twin.yaml").faults] == [0.102]
