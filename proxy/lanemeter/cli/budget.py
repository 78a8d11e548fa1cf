"""`lanemeter budget`: `list` is a report, and `add` and `release` change the ledger."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from lanemeter.budgets import settlement
from lanemeter.budgets.balances import WINDOWS, Bucket, bucket_of, show_bucket
from lanemeter.budgets.limits import Budget
from lanemeter.calls import SECOND_US, Call
from lanemeter.cli.options import ConfigOption, LedgerOption, change_ledger, report_command
from lanemeter.config.loading import load_config
from lanemeter.config.settings import Config
from lanemeter.errors import UserError
from lanemeter.ledger.ledger import Ledger, now_us
from lanemeter.ledger.reader import LedgerReader
from lanemeter.money import MAX_AMOUNT, Unit, parse_amount, show_amount
from lanemeter.reports import budgets, terminal
from lanemeter.reports.context import may_create
from lanemeter.reports.formatting import show_seconds
from lanemeter.reports.options import parse_case, parse_name

app = typer.Typer(no_args_is_help=True, help="Show budgets, top one up, or release a batch.")
app.command("list")(report_command(budgets.command, is_about_budgets=True))


@app.command(context_settings={"ignore_unknown_options": True})  # so that -5 is an amount
def add(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The budget, as `budget list` names it.")
    ],
    amount: Annotated[
        str,
        typer.Argument(metavar="AMOUNT", help="Such as 5, 2Mtok or 100calls. -5 takes 5 back."),
    ],
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="The run, for a per-run or per-case budget.")
    ] = None,
    case: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The case, for a per-case budget, in every arm."),
    ] = None,
    config: ConfigOption = None,
    ledger: LedgerOption = None,
) -> None:
    """Raise one bucket's limit, at once and in every proxy on the ledger.

    This resumes a paused run.
    """
    settings = load_config(config, ledger=ledger)
    top_up = partial(_top_up, config=settings, name=name, amount=amount, run=run, case=case)
    terminal.show(change_ledger(settings, top_up, create=may_create(settings, ledger)))


@app.command()
def release(
    batch_id: Annotated[
        str | None,
        typer.Argument(metavar="[CALL_OR_BATCH_ID]", help="With none, list what can be released."),
    ] = None,
    config: ConfigOption = None,
    ledger: LedgerOption = None,
) -> None:
    """Stop budgets counting the estimate of a batch that no poll can settle.

    Its cost stays unknown. This does not cancel it, so the provider may still bill it.
    """
    settings = load_config(config, ledger=ledger)
    if batch_id is None:
        batches = change_ledger(settings, _estimated_batches, create=may_create(settings, ledger))
        with terminal.piped_output():
            _show_batches(batches)
        return
    batch = change_ledger(settings, partial(_release_batch, typed_id=batch_id))
    until = ", until its usage passes a proxy on this ledger" if batch.response_id else ""
    terminal.show(
        f"Released {batch_id}. Budgets no longer count its estimate of {_estimate(batch)}.",
        f"Its cost stays unknown{until}. The provider may still bill it.",
    )


# Top-ups


async def _top_up(
    ledger: Ledger, config: Config, name: str, amount: str, run: str | None, case: str | None
) -> str:
    """Raise one bucket's limit, or take a top-up back. Return what to tell the user."""
    reader = ledger.reader
    run = None if run is None else parse_name("run", run)
    case = None if case is None else parse_case(case)
    budget = _named(reader.budgets(config.budget_rules(), run), name)
    unit, added = _amount(budget, amount)
    bucket = _bucket(budget, run or budget.run, case)
    key = budget.top_up_key(bucket, unit)
    pauses = [pause for pause in reader.pauses() if pause.budget == name]
    was_paused = any(budget.top_up_key(pause.bucket, pause.unit) == key for pause in pauses)
    if not was_paused:
        _check_ids(reader, budget, bucket)
    _check_sum(budget, unit, reader.balances.top_ups().get(key, 0), added)

    await ledger.top_up(key, added)

    limit = show_amount(unit, budget.limits[unit] + reader.balances.top_ups()[key])
    size = show_amount(unit, abs(added))
    change = f"Added {size} to" if added > 0 else f"Took back {size} from"
    where = show_bucket(bucket)
    if not where.startswith("("):  # "(no run)" has its own brackets
        where = f"({where})"
    until = ", until it resets" if bucket.per in WINDOWS else ""
    sentences = [f"{change} {name} {where}.", f"Its limit is {limit}{until}."]
    if was_paused and added > 0:
        sentences.append("Paused calls go on as far as that covers them.")
    return " ".join(sentences)


def _named(budgets: Sequence[Budget], name: str) -> Budget:
    found = [budget for budget in budgets if budget.name == name]
    if not found:
        known = ", ".join(budget.name for budget in budgets) or "none"
        raise UserError(
            f"there is no budget {name!r} (known: {known}). "
            "One given to `lanemeter run` needs --run."
        )
    if len(found) > 1 and (found[0].is_flag or found[0].per in ("run", "case")):
        raise UserError(f"several runs have a budget {name!r}; name one with --run")
    return found[0]


def _amount(budget: Budget, text: str) -> tuple[Unit, int]:
    first_unit = next(iter(budget.limits))
    try:
        unit, amount = parse_amount(text.strip().removeprefix("-"), bare=first_unit)
    except ValueError as error:
        raise UserError(f"AMOUNT: {error}") from error
    if unit not in budget.limits:
        raise UserError(f"{budget.name} limits {' and '.join(budget.limits)}, not {unit}")
    if not amount:
        raise UserError("AMOUNT cannot be zero")
    return unit, -amount if text.strip().startswith("-") else amount


def _bucket(budget: Budget, run: str | None, case: str | None) -> Bucket:
    has_no_bucket = f'{budget.name} has per = "{budget.per}", so it has no bucket for one'
    if case and budget.per != "case":
        raise UserError(f"{has_no_bucket} case")
    if run and budget.per not in ("run", "case") and not budget.run:
        raise UserError(f"{has_no_bucket} run")
    return bucket_of(budget.per, run, case, now_us())


def _check_ids(ledger: LedgerReader, budget: Budget, bucket: Bucket) -> None:
    """Refuse the bucket of calls without an id if it has none, since a flag was then forgotten."""
    missing = []
    if budget.per in ("run", "case") and bucket.run is None:
        missing.append("--run")
    if budget.per == "case" and bucket.case is None:
        missing.append("--case")
    if not missing:
        return
    balances = ledger.balances.of([bucket])
    if not balances[bucket]:
        flags = " and ".join(missing)
        raise UserError(f"{budget.name} has a bucket for each {budget.per}; say which with {flags}")


def _check_sum(budget: Budget, unit: Unit, before: int, added: int) -> None:
    if before + added < 0:
        raise UserError(
            f"only a top-up can be taken back, and this limit has had {show_amount(unit, before)}"
        )
    if added > 0 and budget.limits[unit] + before + added > MAX_AMOUNT:
        raise UserError(f"AMOUNT: a limit cannot pass {show_amount(unit, MAX_AMOUNT)}")


# Releasing the estimate of a batch


async def _estimated_batches(ledger: Ledger) -> list[Call]:
    """Return the batches whose estimates count in budgets, oldest first."""
    rows = await ledger.unbooked_batches()
    # With no proxy running, nothing has yet marked a killed one's rows as interrupted.
    batches = [settlement.interrupt(row) if row.outcome == "pending" else row for row in rows]
    return [batch for batch in batches if batch.estimated_nanousd or batch.estimated_tokens]


async def _release_batch(ledger: Ledger, typed_id: str) -> Call:
    """Release a batch, named by its call's id or its provider's. Return its row as it was."""
    batches = await _estimated_batches(ledger)
    named = [batch for batch in batches if typed_id in (batch.id, batch.response_id)]
    if not named:
        raise UserError(
            f"budgets count no estimate for a batch {typed_id!r}. "
            "It may be booked or released already. `lanemeter budget release` lists the others."
        )
    if len(named) > 1:
        call_ids = ", ".join(batch.id for batch in named)
        raise UserError(f"several batches have the id {typed_id!r}; name one call: {call_ids}")
    [batch] = named
    if not await ledger.record([settlement.release(batch)]):
        raise UserError(
            f"the batch {typed_id!r} has just changed, so nothing was released. "
            "`lanemeter budget release` lists those that still count."
        )
    return batch


def _show_batches(batches: list[Call]) -> None:
    if not batches:
        terminal.show("Budgets count no estimate for any batch.")
        return
    rows = [
        [
            batch.response_id or batch.id,
            "open" if batch.response_id else "interrupted",
            batch.lane,
            batch.run or "",
            show_seconds(max(now_us() - batch.started_us, 0) / SECOND_US),
            _estimate(batch),
        ]
        for batch in batches
    ]
    terminal.show(
        # An id that is folded cannot be pasted, so other columns give way to it.
        terminal.table(
            ["Id"], ["State", "Lane", "Run", "Age", "Estimate"], rows, spare=["Lane", "Run"]
        ),
        "",
        "An open batch is booked once its last status and its results pass through a proxy.",
        "To stop budgets counting one without that: lanemeter budget release ID",
    )


def _estimate(batch: Call) -> str:
    if batch.estimated_nanousd:
        return show_amount("usd", batch.estimated_nanousd)
    return show_amount("tokens", batch.estimated_tokens or 0)
