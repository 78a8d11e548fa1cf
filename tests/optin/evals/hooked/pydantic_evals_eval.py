from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator
from shop import REQUESTS, answer, in_thread, passes


class Helpful(Evaluator):
    async def evaluate(self, ctx):
        return {"helpful": await in_thread(passes, ctx.output), "brevity": 0.5}


dataset = Dataset(name="shop", cases=[Case(inputs=each) for each in REQUESTS], evaluators=[Helpful()])
dataset.evaluate_sync(answer, name="terse", repeat=2, max_concurrency=3, progress=False)
dataset.evaluate_sync(answer, name="polite", repeat=2, max_concurrency=3, progress=False)
