"""`orthostream fit`: the estimate for a file, with no server."""

from pathlib import Path
from typing import Any

import click

from orthostream.progress import progress_bar
from orthostream_server.cli.output import result_flags, show_result
from orthostream_server.cli.spec_flags import require_essentials, sheet_flag, spec_fields, spec_flags


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@spec_flags
@sheet_flag
@click.option("--until", metavar="TIME", help="The file is complete up to here; its latest event by default.")
@result_flags
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.html",
    help="Also write the dashboard's view as one self-contained page.",
)
def fit(
    file: Path,
    as_json: bool,
    interval: str,
    report: Path | None,
    sheet: str | None,
    until: str | None,
    **flags: Any,
) -> None:
    """Estimate the effect in a file, with no server.

    FILE is CSV, a workbook, JSON, NDJSON, Parquet or Arrow, zipped or not, in any row order and of any size.
    It may also be a folder of such files, or a glob in quotes, such as 'logs/2025-*.parquet'.
    """
    fields = spec_fields(flags)
    require_essentials(fields)
    if report and not report.parent.is_dir():
        raise click.BadParameter(f"there is no folder {str(report.parent)!r}", param_hint="--report")
    if report and report.exists() and file.exists() and report.samefile(file):
        raise click.BadParameter("it would overwrite the data; name another file", param_hint="--report")
    with progress_bar("Fitting") as progress:
        from orthostream.estimator import fit_stream

        stream = fit_stream(
            file, fields, sheet=sheet, until=until, history=report is not None, progress=progress
        )
    result = stream.result()
    if report:
        from orthostream.result.page import render

        page = render(file.name, stream.spec, result, stream.diagnostics(), stream.history())
        report.write_text(page, encoding="utf-8")
    show_result(result, as_json, interval)
