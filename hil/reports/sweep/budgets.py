"""Checking that the lines of a panel have equal power budgets."""

from collections.abc import Mapping

from hil.results.sweep.reader import StoredPoint


def describe_unequal_budgets(points: Mapping[str, StoredPoint]) -> str:
    """Return a warning that lists the budget of each of `points` by its label, or "" if all are equal.

    The ideal scheme needs no power, so it is excluded.
    """
    labels_by_budget: dict[str, list[str]] = {}
    for label, point in points.items():
        if point.scheme_kind != "ideal":
            labels_by_budget.setdefault(_describe_budget(point), []).append(label)
    if len(labels_by_budget) < 2:
        return ""
    budgets_text = "".join(f" {budget}: {'; '.join(labels)}." for budget, labels in labels_by_budget.items())
    return f"Unequal power budgets, so these are not compared on equal terms.{budgets_text}"


def _describe_budget(point: StoredPoint) -> str:
    scheme, budgets = point.settings["scheme"], point.metadata["max_power"]
    unit = " W" if point.get_metric("energy").unit == "J" else ""
    if "total_power" in scheme:
        total_power = scheme["total_power"] or max(budgets)
        budgets = [min(budget, total_power) for budget in budgets]
        concurrent_count = (scheme.get("group_size") or len(budgets)) if "allocation" in scheme else 1
        if total_power < sum(sorted(budgets)[-concurrent_count:]):
            return (
                f"{total_power:g}{unit} shared by the {min(concurrent_count, len(budgets))} devices that send at once"
            )
    if len(set(budgets)) == 1:
        return f"{budgets[0]:g}{unit} for each device"
    return f"{', '.join(f'{budget:g}' for budget in budgets)}{unit} by device"
