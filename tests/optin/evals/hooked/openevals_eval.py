import asyncio
import uuid

import langsmith
from langsmith.schemas import Example
from openevals.simulators import run_multiturn_simulation
from shop import REQUESTS, answer, complain, in_thread, passes


def terse(inputs):
    def user(trajectory, **_):
        return {"role": "user", "content": complain(inputs["request"])}

    def app(message, **_):
        return {"role": "assistant", "content": answer(message["content"])}

    return {"said": run_multiturn_simulation(app=app, user=user, max_turns=1)["trajectory"][-1]["content"]}


async def polite(inputs):
    return {"said": await in_thread(answer, inputs["request"])}


def helpful(outputs):
    return passes(outputs["said"])


dataset = uuid.uuid4()
examples = [Example(id=uuid.uuid4(), dataset_id=dataset, inputs={"request": each}) for each in REQUESTS]
options = {"evaluators": [helpful], "num_repetitions": 2, "max_concurrency": 3, "upload_results": False}
langsmith.evaluate(terse, examples, **options)
asyncio.run(langsmith.aevaluate(polite, examples, **options))
