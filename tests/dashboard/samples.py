"""Made-up results, for shapes that would take a real stream long to reach."""

import math
import random

from orthostream.result import Diagnostics, Effect, History, Lift, Mark, Path, Result
from orthostream.result.headline import headline
from orthostream.result.page import render
from orthostream.spec import Spec


def effect_at(n, outcome, arm, term, estimate):
    error = 2 / math.sqrt(n)
    half = error * math.sqrt((1 + 600 / n) * math.log((1 + n / 600) * 400))
    cs = [estimate - half, estimate + half]
    lift = Lift(estimate / 4, None, [bound / 4 for bound in cs])
    return Effect(outcome, arm, term, estimate, error, None, cs, 0.02, lift, None, 4, 4 + estimate)


def made_up_report(fields, sizes, name="made-up"):
    spec = Spec.parse(fields)
    draw = random.Random(0)
    effects, paths = [], []
    for outcome in spec.outcomes:
        for arm in spec.arms[1:]:
            truth = draw.gauss(0, 0.1)
            steps = [effect_at(n, outcome.name, arm, None, draw.gauss(truth, n**-0.5)) for n in sizes]
            lower, upper = zip(*(step.cs for step in steps), strict=True)
            paths.append(Path(outcome.name, arm, None, [step.estimate for step in steps], lower, upper))
            effects.append(steps[-1])
    n = sizes[-1]
    result = Result(n, 0, 0, "ready", [], [effect.estimate for effect in effects], effects, spec.model, True)
    result.headline = headline(spec, result)
    history = History(sizes, [None] * len(sizes), paths, [Mark("refit", sizes[0], None)])
    return render(name, spec, result, Diagnostics(n, 1, [], [], [], [], None), history)
