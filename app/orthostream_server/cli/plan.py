"""`orthostream plan`: the units and days that a test will need, from past data."""

import json
from pathlib import Path
from typing import Any

import click

from orthostream.errors import SpecError
from orthostream_server.cli.spec_flags import FILE, sheet_flag, spec_fields, spec_flags


@click.command()
@click.argument("file", type=FILE)
@click.option(
    "--detect", metavar="2%", help="The smallest effect that matters: a number, or a share of the mean."
)
@click.option(
    "--units-per-day", type=float, help="The pace of enrolment; by default the file's, from --time."
)
@click.option("--power", type=float, default=0.8, help="The chance of detecting the effect.")
@spec_flags
@sheet_flag
@click.option("--until", metavar="TIME", help="The file is complete up to here; its latest event by default.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(file: Path, as_json: bool, **flags: Any) -> None:
    """Size a test from past data, with adjustment and without.

    FILE has the outcomes and covariates of past users. It needs no arms.
    """
    from orthostream import planning

    fields = spec_fields(flags)
    if "outcomes" not in fields:
        raise SpecError("name a column with --outcome, or give a --spec file that has 'outcomes'")
    found = planning.plan(file, **fields)
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else str(found))
