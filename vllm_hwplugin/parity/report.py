"""Condenses results to a row for each variant, back end and dtype."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from vllm_hwplugin.parity.table import Result


def rows(results: Iterable[Result]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.variant, result.backend, result.dtype].append(result)
    return [_row(group) for _, group in sorted(groups.items())]


def _row(group: list[Result]) -> dict[str, Any]:
    ran = [result for result in group if not result.skipped]
    worst = max(ran or group, key=lambda each: (not each.ok, (each.error or 0) / each.tolerance))
    skipped = [result for result in group if result.skipped]
    notes = [worst.fault, f"{len(skipped)} not run: {skipped[0].skipped}" if skipped else None]
    return {
        "variant": worst.variant,
        "backend": worst.backend,
        "dtype": worst.dtype,
        "status": "FAIL" if not worst.ok else "ok" if ran else "not run",
        "cases": len(ran),
        "worst_case": worst.case,
        "error": worst.error,
        "tolerance": worst.tolerance,
        "note": "; ".join(filter(None, notes)) or None,
    }
