from opik.evaluation import evaluate_on_dict_items
from opik.evaluation.metrics import BaseMetric
from opik.evaluation.metrics.score_result import ScoreResult
from shop import REQUESTS, answer, passes


class Helpful(BaseMetric):
    def score(self, output, **_):
        return ScoreResult(name=self.name, value=float(passes(output)))


def terse(item):
    return {"output": answer(item["request"])}


items = [{"request": each} for each in REQUESTS]
evaluate_on_dict_items(items, terse, scoring_metrics=[Helpful(name="helpful", track=False)], scoring_threads=3)
