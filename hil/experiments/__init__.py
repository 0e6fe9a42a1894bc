"""The procedures that users start: training runs, sums, sweeps, surveys, scans and replays."""
