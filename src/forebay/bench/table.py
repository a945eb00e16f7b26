"""A report, as `forebay bench` prints it."""

from typing import Any


def as_table(report: dict[str, Any]) -> str:
    def times(ms: dict[str, float]) -> str:
        return " / ".join(f"{ms[name]:,.{int(ms[name] < 100)}f}" for name in ("p50", "p90", "p99"))

    machine, notes = report["machine"], []
    rows = [
        [
            "",
            "tokens/s",
            "first token, ms",
            "between tokens, ms",
            *["peak MiB", "bandwidth", "arithmetic"] * bool(machine),
        ]
    ]
    for name, result in report["workloads"].items():
        rows.append(
            [
                name,
                f"{result['tokens_per_second']:,.1f}",
                times(result["first_token_ms"]),
                times(result["inter_token_ms"]),
            ]
        )
        if machine:
            rows[-1] += (
                f"{result['peak_mib']:,.0f}",
                f"{result['bandwidth_share']:.0%}",
                f"{result['arithmetic_share']:.0%}",
            )
        if result["output_tokens"] != result["asked_tokens"]:
            notes.append(
                f"In {name}, {result['failed']} requests failed, and "
                f"{result['output_tokens']:,} of {result['asked_tokens']:,} tokens came."
            )
    notes.append("Times are the 50th / 90th / 99th percentiles.")
    if machine:
        speeds = (
            f"{machine['bytes_per_second'] / 1e9:,.1f} GB/s and {machine['operations_per_second'] / 1e9:,.0f} Gop/s"
        )
        where = f"the {machine['gpu']}" if machine["gpu"] else f"{machine['threads']} threads"
        notes.append(f"Shares are of {speeds}, measured here on {where}.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([*("   ".join(map(str.rjust, row, widths)) for row in rows), "", *notes])
