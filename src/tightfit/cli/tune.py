"""`tightfit tune`."""

import json
from typing import Any

import click

from tightfit import file_ops
from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Parsed, Request, model_options
from tightfit.cli.starting import listener_for, offer_better_engine, say, verbose_option
from tightfit.plan.turn import USUAL_MIX
from tightfit.report.tuning import showing_trials, summary, tuning_json
from tightfit.runtime.profiles.matching import profiles_of
from tightfit.runtime.survey import survey
from tightfit.tune.saved_fill import SavedFill
from tightfit.tune.session import Terms, Tuning
from tightfit.units import parse_duration


@model_options
@click.command(cls=ModelCommand)
@click.option(
    "--time",
    "seconds",
    type=Parsed(parse_duration, "TIME"),
    default="10m",
    help="How long it may take. Default: 10m.",
)
@click.option(
    "--fill", is_flag=True, help="Then really fill the whole context, however long that takes."
)
@click.option("--fresh", is_flag=True, help="Do not resume an interrupted run.")
@click.option("--forget", is_flag=True, help="Only remove MODEL's profiles.")
@verbose_option
def tune(
    seconds: float,
    fill: bool,
    fresh: bool,
    forget: bool,
    verbose: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Measure, and remember the fastest settings for MODEL on this machine.

    `serve`, `run`, `plan` and `bench` then use them. Give the --context that you will serve with.
    """
    request = Request.of(shared)
    found = survey(request.open_chat_model(download=not forget), request.goal, request.setup)
    if forget:
        for path, _ in (profiles := profiles_of(found, say)):
            file_ops.remove(path)
        SavedFill.forget()
        return say(f"Removed {len(profiles)} profile{'s' * (len(profiles) != 1)}.")
    found = offer_better_engine(found, request.goal)
    terms = Terms(request.goal.mix or USUAL_MIX, seconds, fill, resume=not fresh)
    tuning = Tuning(found, request.goal, terms, listener_for(found.model.name, verbose))
    if len(tuning.journal):
        say(f"Resuming, with {len(tuning.journal)} of the interrupted run's trials.")
    try:
        with showing_trials(tuning):
            winner, profile = tuning.run()
    except KeyboardInterrupt:
        say(f"Stopped. The same command goes on from here (trials kept: {len(tuning.journal)}).")
        raise
    if as_json:
        click.echo(json.dumps(tuning_json(tuning, winner, profile), indent=2))
    else:
        click.echo("\n".join(summary(tuning, winner, profile)))
    return say(f"Saved the profile as {profile.save()}")
