"""What a version learned from, as lines of text."""

import hashlib

from model_store.bundle.lineage import SourceLog
from model_store.bundle.reader import Bundle
from model_store.common.text import format_table, format_time


def describe_source(source: SourceLog) -> list[str]:
    """Its files, rows, clicks, time range and hash, and what a person accepted."""
    more = f" and {source.file_count - 1:,} more" if source.file_count > 1 else ""
    times = [
        format_time(time) for time in (source.first_time, source.last_time) if time is not None
    ]
    digests = [file.sha256 for file in source.files]
    digest = hashlib.sha256("".join(digests).encode()).hexdigest() if more else digests[0]
    return [
        source.files[0].name + more,
        f"{source.rows:,}",
        f"{source.clicks:,.0f}",
        " to ".join(times),
        digest[:12],
        ", ".join(source.accepted),
    ]


SOURCE_HEADINGS = ["log", "new rows", "clicks", "event times", "SHA-256", "accepted despite"]


def describe_provenance(bundle: Bundle, names: dict[str, str]) -> list[str]:
    """`names` has this store's name for each model's id."""
    manifest = bundle.manifest
    lineage = manifest.lineage
    lines = [
        f"It predicts {bundle.outcome or 'clicks in joined feedback'!r}. Its id is {bundle.id}."
    ]
    if origin := manifest.promoted_from:
        lines.append(f"Promoted from {origin.version} of {origin.store}.")
    if manifest.gate:
        lines.append(manifest.gate.reason)
    if lineage.ancestors:
        ancestors = (
            names.get(each.id) or f"{each.id} (once {each.version}; not in this store)"
            for each in lineage.ancestors
        )
        lines.append(f"Its weights go back through: {', '.join(ancestors)}.")
    if not lineage.sources:
        return [*lines, "Its bundle does not record what it learned from."]
    unlisted = lineage.logs - len(lineage.sources)
    earlier = f", of which the first {unlisted:,} are no longer listed" if unlisted else ""
    lines.append(f"Learned from {lineage.rows:,} rows; logs: {lineage.logs:,}{earlier}.")
    return [*lines, format_table([SOURCE_HEADINGS, *map(describe_source, lineage.sources)])]
