from orthostream.result import Breach, Headline, Problem, Result, Verdict

MISMATCH = Problem("sample_ratio_mismatch", "Arm B has too few rows.", serious=True)


def result(decision=None, arm="B", crossed=(), problems=()):
    breaches = [Breach(arm, outcome) for outcome in crossed]
    verdict = decision and Verdict(decision, arm, f"{decision} {arm}.", "The reason.", breaches)
    status = "unreliable" if any(problem.serious for problem in problems) else "ready"
    headline = Headline(decision, verdict.message, [verdict.reason]) if verdict else Headline(status, "")
    return Result(1_000, 0, 0, status, list(problems), [], [], "ate", True, verdict, headline=headline)
