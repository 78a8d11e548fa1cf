import mlflow
from shop import REQUESTS, answer, passes


@mlflow.genai.scorer
def helpful(outputs):
    return "yes" if passes(outputs) else "no"


@mlflow.genai.scorer
def brevity(outputs):
    return 0.5


mlflow.set_tracking_uri("sqlite:///mlflow.db")
rows = [{"inputs": {"request": each}} for each in REQUESTS]
mlflow.genai.evaluate(data=rows, predict_fn=answer, scorers=[helpful, brevity])
