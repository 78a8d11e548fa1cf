from collections import Counter

from exporters.scrapes import scrape
from lanemeter.calls import Call
from lanemeter.telemetry import Telemetry
from lanemeter_exporters.webhook import Webhook
from rig import budget, table


class Recorder:
    name = "recorder"

    def __init__(self):
        self.got = []

    def export(self, call):
        self.got.append("ended")

    def export_late(self, call):
        self.got.append("late")


class Broken:
    name = "broken"

    def export(self, call):
        raise RuntimeError("injected")

    export_late = export


def test_an_exporter_that_raises_is_counted_and_logged_once_and_the_next_still_gets_the_call(caplog):
    recorder = Recorder()
    exporters = Telemetry(
        None, (), [Broken(), recorder], Counter(), prometheus=None, otlp=None, webhooks=(), read_threads=None
    )
    call = Call(id="1", started_us=0, lane="agent", provider="openai", api="chat")
    exporters.publish(call)
    exporters.republish(call)
    assert recorder.got == ["ended", "late"]
    assert exporters.faults == {"broken": 2}
    assert len(caplog.messages) == 1


async def test_calls_and_refusals_go_on_while_an_exporter_raises(site, stand_in, monkeypatch):
    monkeypatch.setattr("lanemeter_exporters.webhook.GAP_SECONDS", 0.01)
    monkeypatch.setattr(Webhook, "export", Broken.export)
    await site.serve(budget(usd=0.2), table("[[alerts]]", url=stand_in.url))
    assert [(await site.call()).status for _ in range(4)] == [200, 200, 403, 403]
    assert (await scrape(site))("faults_total", boundary="alerts[1]") == 4
    assert (await site.get("/healthz")).status == 200
