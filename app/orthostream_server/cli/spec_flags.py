"""The flags that describe a spec, shared by `fit` and `send`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from orthostream.errors import SpecError

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
sheet_flag = click.option("--sheet", metavar="NAME", help="The sheet, of a workbook in which several fit.")


class _ModelOption(click.Option):
    """Its help lists the models that use it. They are looked up only when it is shown, which keeps start-up quick."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from orthostream.spec.models import MODELS, models_with

        record = super().get_help_record(ctx)
        return record and (
            record[0],
            record[1].replace("{models}", ", ".join(models_with(self.name or "") or MODELS)),
        )


def _split(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",") if name.strip()] or None


def _shares(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, float] | None:
    shares = {}
    for pair in _split(context, option, values) or []:
        arm, _, share = pair.rpartition("=")
        try:
            if not arm or arm.strip() in shares:
                raise ValueError
            shares[arm.strip()] = float(share)
        except ValueError:
            raise click.BadParameter(f"{pair!r}; give each arm's share once, as in A=0.5,B=0.5") from None
    return shares or None


def _names(*flags: str, help: str, metavar: str = "A,B", **more: Any) -> Any:
    return click.option(*flags, multiple=True, callback=_split, metavar=metavar, help=help, **more)


def _column(flag: str, help: str) -> Any:
    return click.option(flag, metavar="COLUMN", help=help)


_FLAGS = [
    _names(
        "--outcome", "--outcomes", "outcomes", metavar="Y", help="What to measure. Repeat it or use commas."
    ),
    _names("--treatment", metavar="D", help="The column of arms or doses."),
    click.option("--control", metavar="LABEL", help="The arm to compare with, unless the arms are 0 and 1."),
    _names("--covariates", help="What to adjust for."),
    click.option(
        "--allocation",
        multiple=True,
        callback=_shares,
        metavar="A=0.5,B=0.5",
        help="The planned shares, which declare a randomised experiment.",
    ),
    _column("--propensity", "Or each event's probability of the arm that it received."),
    click.option(
        "--model",
        metavar="NAME",
        cls=_ModelOption,
        help="{models}, or an installed loss; ate by default.",
    ),
    _names("--arms", help="Every arm, if the file lacks some."),
    _names("--categorical", help="Covariates that are categories although they look like numbers."),
    _names("--modifiers", help="What the effect varies with ({models}).", cls=_ModelOption),
    _names("--segments", help="Columns to break the effect down by."),
    click.option("--instrument", metavar="COLUMN", help="The instrument ({models}).", cls=_ModelOption),
    click.option("--cost", type=float, help="Of treating one unit, in the outcome's units (uplift)."),
    click.option("--by", metavar="5%", help="How far to move the treatment: an amount or a share (shift)."),
    _names(
        "--surrogates", help="Early signs of the outcome. Rows with an outcome and no arm teach (surrogate)."
    ),
    _column("--weights", "Each row's sampling weight."),
    _column("--cluster", "Rows that share it are correlated."),
    _column("--unit", "Rows that share it are events of one randomised unit."),
    _column("--time", "Each event's time."),
    click.option("--window", metavar="14d", help="How long after exposure outcomes count."),
    click.option("--lateness", metavar="1h", help="How far out of order events may be."),
    _column("--event-id", "Repeats of it count once."),
    click.option("--learner", metavar="NAME", help="auto (the default), linear, trees, network or rff."),
    click.option(
        "--optimizer", metavar="NAME", help="newton (the default), sgd, averaged, momentum or adam."
    ),
    click.option("--gradient", metavar="NAME", help="orthogonal, orthogonalized, plain or second_order."),
    click.option("--alpha", type=float, help="The error rate; 0.05 by default."),
    click.option(
        "--planned-size", type=int, help="Where the confidence sequence is tightest; 5,000 by default."
    ),
    click.option("--seed", type=int, help="0 by default."),
    click.option("--spec", type=FILE, help="A JSON spec, for every other field. Flags override it."),
]


def spec_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def spec_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """The spec's fields as far as the user gave them."""
    given = {name: value for name, value in flags.items() if value is not None}
    if len(given.get("treatment", ())) == 1:
        given["treatment"] = given["treatment"][0]
    return _read_spec(given.pop("spec")) | given if "spec" in given else given


def require_essentials(fields: dict[str, Any]) -> None:
    for field, flag in (("outcomes", "--outcome"), ("treatment", "--treatment")):
        if field not in fields and "source" not in fields:
            raise SpecError(f"name a column with {flag}, or give a --spec file that has {field!r}")


def _read_spec(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise SpecError(f'{path} must hold one object, as in {{"outcomes": ["y"], "treatment": "d"}}')
    return fields
