import asyncio

from shop import REQUESTS, answer, passes
from strands_evals import Case, Experiment
from strands_evals.evaluators import Evaluator
from strands_evals.types import EvaluationOutput


class Helpful(Evaluator):
    def evaluate(self, case):
        passed = passes(case.actual_output)
        return [EvaluationOutput(score=float(passed), test_pass=passed)]


def terse(case):
    return answer(case.input)


evaluators = [Helpful(name="helpful"), Helpful(name="again")]
experiment = Experiment(cases=[Case(input=each) for each in REQUESTS], evaluators=evaluators)
asyncio.run(experiment.run_evaluations_async(terse, max_workers=3))
