"""A page as a reader sees it, without a browser."""

from html.parser import HTMLParser
from urllib.parse import urlencode

BROWSER = {"Accept": "text/html"}
NAMES = ['"><img src=x onerror=alert(1)>', "..", "javascript:a/b?c=d&run=e#f {{ 7*7 }} %2F + é 評"]
_VOID = {"meta", "link", "input", "br"}
_UNSEEN = {"style", "script", "title"}


class Shown(HTMLParser):
    """`text` is all that is shown, and `parts` has that of each element with an id."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.elements = []
        self.links = {}  # by their text
        self.tooltips = []
        self._words = {"": []}
        self._open = []
        self.feed(source)
        self.parts = {name: " ".join(words) for name, words in self._words.items()}
        self.text = self.parts[""]

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag not in _VOID:
            self._open.append((tag, dict(attrs)))

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        if self._open and self._open[-1][0] in _UNSEEN:
            self.tooltips += [data] * any(tag == "svg" for tag, _ in self._open)
            return
        for name in {"", *(attrs.get("id", "") for _, attrs in self._open)}:
            self._words.setdefault(name, []).extend(data.split())
        for tag, attrs in self._open:
            if tag == "a" and data.strip():
                self.links[data.strip()] = attrs["href"]

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}

    def values_of(self, tag, attribute):
        return [attrs[attribute] for name, attrs in self.elements if name == tag and attribute in attrs]

    @property
    def needs_attention(self):
        return any("notice" in attrs.get("class", "") for _, attrs in self.elements)


def address(view="", **query):
    return f"/lanemeter/{view}?{urlencode(query)}"


async def visit(site, target, status=200, headers=None):
    reply = await site.get(target, headers=BROWSER | (headers or {}))
    page = Shown(reply.body.decode())
    assert (reply.status, reply.headers["Content-Type"]) == (status, "text/html; charset=utf-8"), page.text
    return page


async def record(site, *calls, reports=()):
    await site.proxy.ledger.record(calls)
    await site.proxy.ledger.record_cases(reports)
