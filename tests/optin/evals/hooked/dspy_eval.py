import asyncio
import json

import dspy
from shop import AGENT, JUDGE, REQUESTS

agent = dspy.LM(f"openai/{AGENT}", cache=False, max_tokens=200)
judge = dspy.LM(f"openai/{JUDGE}", cache=False, max_tokens=200)


class Terse(dspy.Module):
    def forward(self, request):
        agent(request)
        return dspy.Prediction(said=request)


class Polite(dspy.Module):
    def forward(self, request):
        asyncio.run(agent.acall(request))
        return dspy.Prediction(said=request)


def helpful(example, prediction, trace=None):
    return json.loads(judge(prediction.said)[0])["pass"]


class Helpful(dspy.Module):
    def forward(self, example, prediction, trace=None):
        return dspy.Prediction(score=helpful(example, prediction))


examples = [dspy.Example(request=each).with_inputs("request") for each in REQUESTS]
evaluate = dspy.Evaluate(devset=examples, num_threads=3, max_errors=100)
evaluate(Terse(), metric=helpful)
evaluate(Polite(), metric=Helpful())
