import asyncio
from dataclasses import dataclass

import ragas
from ragas.metrics import discrete_metric
from ragas.metrics.base import SingleTurnMetric
from shop import REQUESTS, answer, in_thread, passes


@discrete_metric(name="helpful", allowed_values=["pass", "fail"])
def helpful(said: str):
    return "pass" if passes(said) else "fail"


@ragas.experiment()
async def terse(row):
    said = await in_thread(answer, row["request"])
    verdict = await asyncio.to_thread(helpful.score, said=said)
    return {**row, "score": verdict.value}


@dataclass
class Helpful(SingleTurnMetric):
    name: str = "helpful"

    def init(self, run_config):
        pass

    async def _single_turn_ascore(self, sample, callbacks):
        return float(await in_thread(passes, sample.user_input))


dataset = ragas.Dataset(name="shop", backend="local/csv", root_dir=".")
for request in REQUESTS:
    dataset.append({"request": request})
asyncio.run(terse.arun(dataset))

samples = ragas.EvaluationDataset([ragas.SingleTurnSample(user_input=each) for each in REQUESTS])
ragas.evaluate(samples, metrics=[Helpful(), Helpful(name="again")], show_progress=False)
