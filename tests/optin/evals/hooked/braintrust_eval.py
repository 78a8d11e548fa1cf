from braintrust import Eval
from shop import REQUESTS, answer, passes


def helpful(output):
    return int(passes(output))


rows = [{"input": each} for each in REQUESTS]
for arm in ("terse", "polite"):
    options = {"experiment_name": arm, "trial_count": 2, "max_concurrency": 3, "no_send_logs": True}
    Eval("shop", data=rows, task=answer, scores=[helpful], **options)
