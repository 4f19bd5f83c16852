"""A store's statistics as text."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from pipeline.console import Json, excerpt, figure

NAMELESS = "(no name)"
KAPPAS = 15
COMMENTS = 5


def share(rate: Json | None) -> str:
    return "-" if rate is None else f"{rate['rate']:.0%} of {rate['judgments']:,}"


def bias(rate: Json | None) -> str:
    return "{rate:.1%} (95% interval {low:.1%} to {high:.1%})".format(**rate) if rate else "no data yet"


def sample_text(judge: str, rate: Json | None) -> str:
    if rate is None:
        return f"No item of the random sample is ranked yet, so the agreement of {judge} with people is not known."
    return f"On {rate['judgments']:,} random items, {judge} agrees with people on {bias(rate)}."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]  # a Chinese character takes two
    return ["", *("  ".join(map(set_cell_size, row, widths)).rstrip() for row in (header, *rows))]


def judges(title: str, against: str, rows: Sequence[Json]) -> list[str]:
    header = [title, "Ranked", "Skipped", "Seconds", against, "With gold", "Earlier wins", "Longer wins"]
    cells = [
        [
            (row["name"] or NAMELESS) + (" (excluded)" if row.get("excluded") else ""),
            f"{row['judgments']:,}",
            f"{row['skipped']:,}",
            figure(row["median_seconds"], ".1f"),
            "-" if row["agreement"] is None else f"{row['agreement']:.1%} of {row['comparisons']:,}",
            *(share(row[name]) for name in ("gold", "position_bias", "length_bias")),
        ]
        for row in rows
    ]
    if any(row.get("alpha_without") is not None for row in rows):
        header.append("Alpha without")
        cells = [[*line, figure(row["alpha_without"], ".3f")] for line, row in zip(cells, rows, strict=True)]
    return table(header, cells)


def summary(stats: Json) -> str:
    items, judgments, progress, pace = (stats[name] for name in ("items", "judgments", "progress", "pace"))
    speed = "no data yet"
    if pace["median_seconds"] is not None:
        speed = f"{pace['median_seconds']:.1f} s an item (median), {pace['hours_left']:.1f} hours of work left"
    alpha = "needs two people on the same items, and verdicts that vary"
    if stats["alpha"] is not None:
        alpha = f"{stats['alpha']:.3f} (Krippendorff's alpha: 1 is perfect, 0 is chance)"
    lines = [
        "Items      {total:,}: {ranked:,} ranked, {gold:,} gold, {for_evaluation:,} for evaluation\n"
        "           {disputed:,} disputed, {settled:,} settled, {retired:,} retired".format(**items),
        "Judgments  {human:,} by people, {model:,} by models, {skipped:,} skips, {superseded:,} superseded\n"
        "           {all_bad:,} all bad, {flagged:,} with flags, {written:,} with a better answer, "
        "{excluded:,} of excluded people".format(**judgments),
        *(["Thumbs     {up:,} up, {down:,} down".format(**stats["thumbs"])] if any(stats["thumbs"].values()) else []),
        "Progress   {collected:,} of {needed:,} rankings by people ({people_per_item} per item)".format(**progress),
        f"Pace       {speed}",
        f"Agreement  {alpha}",
        f"Position   the response shown earlier wins: {bias(stats['position_bias'])}",
        f"Length     the longer response wins: {bias(stats['length_bias'])}",
        *judges("Annotator", "With the rest", stats["annotators"]),
        *judges("Model", "With people", stats["models"]),
    ]
    if sampled := [row for row in stats["models"] if row["sample_agreement"]]:
        lines.append('"With people" is too low, since it includes the suspected errors that a review sent to them.')
        lines += [sample_text(row["name"], row["sample_agreement"]) for row in sampled]
    kappas = sorted(stats["kappas"], key=lambda row: -row["comparisons"])
    lines += table(
        ["Annotators", "Cohen's kappa", "Same verdict", "Comparisons"],
        [
            [
                ", ".join(row["annotators"]),
                figure(row["kappa"], ".3f"),
                f"{row['agreement']:.1%}",
                str(row["comparisons"]),
            ]
            for row in kappas[:KAPPAS]
        ],
    )
    if len(kappas) > KAPPAS:
        lines.append(f"--json has {len(kappas) - KAPPAS:,} more.")
    lines += table(
        ["Most disputed", "Distance", "Prompt"],
        [[row["id"], f"{row['disagreement']:.2f}", excerpt(row["prompt"], 70)] for row in stats["disputed"]],
    )
    lines += table(
        ["Latest comments", "By", ""],
        [[row["id"], row["annotator"], excerpt(row["comment"], 70)] for row in stats["comments"][:COMMENTS]],
    )
    return "\n".join(lines)
