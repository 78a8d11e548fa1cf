"""The page's plots, as marks that the `draw` macro turns into SVG.

Positions are percentages from the top left, so that a plot fits any width.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from lanemeter.calls import SECOND_US, STANDARD_LANES, UNTAGGED, Call, lane_order, to_datetime
from lanemeter.money import show_usd
from lanemeter.reports.formatting import show_count, show_figure
from lanemeter.reports.scores import show_mean
from lanemeter.reports.tradeoffs import Candidate
from lanemeter.text import plural
from lanemeter.web.rendering import show_call_cost, show_duration, show_outcome

_OTHER_LANE_COLOURS = 4  # in the stylesheet, besides those of the standard lanes

_MAX_SLOTS = 60
_MIN_SLOTS = 12
_COST_BANDS = 24
_BAR_SHARE = 0.8  # of its slot's width
_DAY_SECONDS = 86_400
# The widths of a time slot. Each is a multiple of the one before, so that slots merge exactly.
_STEP_SECONDS = (
    *(1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200),
    *(_DAY_SECONDS * 2**doublings for doublings in range(20)),
)

_MAX_MARKS = 400  # in one lane of a case; a longer case is thinned out evenly
_ROW_PX = 34
_MIN_BAR_WIDTH = 0.4
_MAX_ROW_NAME_LENGTH = 15

_LOGARITHMIC_FROM = 30  # the ratio of the highest cost to the lowest
_MAX_SCORE = 1e300  # so that the axis has a finite length
_MAX_LABEL_LENGTH = 32
_MAX_NAMED_DOTS = 12  # among more, only the best trade-offs are named
# About how much of a plot a label takes, in percent, on a wide screen and on a slim one.
_CHARACTER_WIDTHS = MappingProxyType({"wide": 0.7, "slim": 2.7})
_LABEL_HEIGHT = 4.5
_LABEL_OFFSET = 5  # from a point up to the middle of its label

T = TypeVar("T")


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    label: str


class Bar(NamedTuple):
    """A rectangle, with its tooltip."""

    x: float
    y: float
    width: float
    height: float
    colour: str
    title: str


class Dot(NamedTuple):
    """A point, with its tooltip and perhaps a link."""

    x: float
    y: float
    colour: str
    title: str
    radius: float = 3
    is_hollow: bool = False
    address: str | None = None


class Line(NamedTuple):
    """A line between two dots."""

    x1: float
    y1: float
    x2: float
    y2: float
    colour: str


class Label(NamedTuple):
    """Text just above a point. `style` has classes of the stylesheet."""

    x: float
    y: float
    text: str
    style: str


@dataclass
class Plot:
    """The axes and marks of one plot."""

    description: str
    height_px: int = 170
    has_named_rows: bool = False
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


class Scale(NamedTuple):
    """A linear axis between two values."""

    low: float
    high: float

    @classmethod
    def up_to(cls, largest: float) -> "Scale":
        """Return a scale from zero to a round figure at or above `largest`."""
        power = 10.0 ** math.floor(math.log10(largest))
        return cls(0, next(power * n for n in (1, 2, 3, 4, 6, 8, 10) if power * n >= largest))

    @classmethod
    def counting_to(cls, largest: int) -> "Scale":
        """Return a scale like that of `up_to`, whose middle tick is a whole number."""
        high = round(cls.up_to(max(largest, 2)).high)
        return cls(0, high + high % 2)

    def from_left(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return 100 * min(max(share, 0), 1)

    def from_top(self, value: float) -> float:
        return 100 - self.from_left(value)

    def x_ticks(self, show: Callable[[float], str]) -> list[Tick]:
        return [Tick(self.from_left(value), show(value)) for value in self._tick_values]

    def y_ticks(self, show: Callable[[float], str]) -> list[Tick]:
        return [Tick(self.from_top(value), show(value)) for value in self._tick_values]

    @property
    def _tick_values(self) -> tuple[float, float, float]:
        return self.low, (self.low + self.high) / 2, self.high


class LaneColours:
    """Gives each lane its colour, as a class of the stylesheet, alike in every view."""

    def __init__(self, configured: Iterable[str]) -> None:
        others = [lane for lane in configured if lane not in STANDARD_LANES]
        self._numbers = {lane: number for number, lane in enumerate(STANDARD_LANES)}
        for index, lane in enumerate(others):
            self._numbers[lane] = len(STANDARD_LANES) + index % _OTHER_LANE_COLOURS

    def __call__(self, lane: str) -> str:
        if lane == UNTAGGED:
            return "grey"
        unconfigured = len(STANDARD_LANES) + sum(lane.encode()) % _OTHER_LANE_COLOURS
        return f"lane-{self._numbers.get(lane, unconfigured)}"


# The plots of a run, or of any other selection of calls


class _TimeUnit(NamedTuple):
    seconds: int
    name: str
    time_format: str


_TIME_UNITS = (
    _TimeUnit(_DAY_SECONDS, "day", "%Y-%m-%d"),
    _TimeUnit(3600, "hour", "%b %d %H:%M"),
    _TimeUnit(60, "minute", "%b %d %H:%M"),
    _TimeUnit(1, "second", "%H:%M:%S"),
)


@dataclass
class _Slot:
    nanousd: Counter[str] = field(default_factory=Counter)  # by lane
    unknown_calls: int = 0  # not counting calls in flight


class Timeline:
    """Adds up spend by lane in slots of time, which widen as needed. Takes calls oldest first."""

    def __init__(self) -> None:
        self._steps = iter(_STEP_SECONDS)
        self._step_us = next(self._steps) * SECOND_US
        self._slots: dict[int, _Slot] = defaultdict(_Slot)

    def add(self, call: Call) -> None:
        while self._slots and call.started_us // self._step_us - self._first_slot >= _MAX_SLOTS:
            self._widen()
        slot = self._slots[call.started_us // self._step_us]
        if call.cost_nanousd is not None:
            slot.nanousd[call.lane] += call.cost_nanousd
        elif call.outcome != "pending":
            slot.unknown_calls += 1

    @property
    def step(self) -> str:
        """The width of a slot in words, such as "5 minutes"."""
        count = self._step_us // SECOND_US // self._unit.seconds
        return plural(count, self._unit.name).removeprefix("1 ")

    def plot(self, colours: LaneColours) -> Plot | None:
        """Return stacked bars, or None when no call has a known cost above zero."""
        tallest = max((slot.nanousd.total() for slot in self._slots.values()), default=0)
        if not tallest:
            return None
        scale = Scale.counting_to(tallest)
        count = max(_MIN_SLOTS, max(self._slots) - self._first_slot + 1)
        count += count % 2  # so that the middle tick is on an edge
        width = 100 / count
        plot = Plot(
            "Spend by lane over time",
            x_ticks=[
                Tick(edge * width, self._time(self._first_slot + edge))
                for edge in (0, count // 2, count)
            ],
            y_ticks=scale.y_ticks(lambda nanousd: show_usd(round(nanousd))),
        )
        for number, slot in self._slots.items():
            left = (number - self._first_slot) * width
            stacked = 0
            for lane in sorted(+slot.nanousd, key=lane_order):
                nanousd = slot.nanousd[lane]
                stacked += nanousd
                bar = Bar(
                    x=left,
                    y=scale.from_top(stacked),
                    width=width * _BAR_SHARE,
                    height=scale.from_left(nanousd),
                    colour=colours(lane),
                    title=f"{self._time(number)}: {lane} {show_usd(nanousd)}",
                )
                plot.bars.append(bar)
            if slot.unknown_calls:
                plot.labels.append(
                    Label(left + width * _BAR_SHARE / 2, scale.from_top(stacked), "?", "flag")
                )
        return plot

    @property
    def _first_slot(self) -> int:
        return next(iter(self._slots))

    @property
    def _unit(self) -> _TimeUnit:
        return next(unit for unit in _TIME_UNITS if self._step_us >= unit.seconds * SECOND_US)

    def _time(self, slot_number: int) -> str:
        return to_datetime(slot_number * self._step_us).strftime(self._unit.time_format)

    def _widen(self) -> None:
        narrow_slots = self._slots
        narrow_us = self._step_us
        self._slots = defaultdict(_Slot)
        self._step_us = next(self._steps) * SECOND_US
        for number, narrow in narrow_slots.items():
            wide = self._slots[number * narrow_us // self._step_us]
            wide.nanousd.update(narrow.nanousd)
            wide.unknown_calls += narrow.unknown_calls


def cost_histogram(costs: Sequence[int]) -> Plot | None:
    """Plot cases' costs on a logarithmic scale, since a few often cost 100 times the rest."""
    paid = [cost for cost in costs if cost > 0]
    if not paid:
        return None
    lowest = min(paid)
    ratio = max(2, max(paid) / lowest) ** (1 / _COST_BANDS)
    bands = Counter(min(_COST_BANDS - 1, int(math.log(cost / lowest, ratio))) for cost in paid)
    edges = [show_usd(round(lowest * ratio**band)) for band in range(_COST_BANDS + 1)]
    scale = Scale.counting_to(max(bands.values()))
    width = 100 / _COST_BANDS
    bars = [
        Bar(
            x=band * width,
            y=scale.from_top(cases),
            width=width * _BAR_SHARE,
            height=scale.from_left(cases),
            colour="ink",
            title=f"{edges[band]} to {edges[band + 1]}: {plural(cases, 'case')}",
        )
        for band, cases in sorted(bands.items())
    ]
    return Plot(
        "How many cases cost how much",
        height_px=128,
        x_ticks=[Tick(band * width, edges[band]) for band in (0, _COST_BANDS // 2, _COST_BANDS)],
        y_ticks=scale.y_ticks(show_count),
        bars=bars,
    )


# The plots of one case


def calls_in_time(calls: Sequence[Call], colours: LaneColours) -> Plot:
    """Plot each call as a bar in its lane's row, or as a red ring if it got no answer."""
    start_us = calls[0].started_us
    end_ms = max((call.started_us - start_us) / 1000 + (call.duration_ms or 0) for call in calls)
    scale = Scale(0, max(end_ms, 2))
    lanes = _by_lane(calls)
    plot = Plot(
        "Calls in time, by lane",
        height_px=_ROW_PX * len(lanes),
        has_named_rows=True,
        x_ticks=scale.x_ticks(show_duration),
    )
    row_height = 100 / len(lanes)
    for row, (lane, lane_calls) in enumerate(lanes.items()):
        middle = (row + 0.5) * row_height
        plot.y_ticks.append(Tick(middle, lane[:_MAX_ROW_NAME_LENGTH]))
        for call in _thinned(lane_calls):
            x = scale.from_left((call.started_us - start_us) / 1000)
            title = f"{call.started_at:%H:%M:%S} {show_outcome(call)}, {show_call_cost(call)}"
            if call.outcome not in ("ok", "pending") or call.delivered is False:
                plot.dots.append(Dot(x, middle, "full", title, radius=5, is_hollow=True))
                continue
            width = max(scale.from_left(call.duration_ms or 0), _MIN_BAR_WIDTH)
            plot.bars.append(
                Bar(x, middle - row_height / 4, width, row_height / 2, colours(lane), title)
            )
    return plot


def input_by_turn(calls: Sequence[Call], colours: LaneColours) -> Plot | None:
    """Plot each lane's input tokens as a line. Return None when no input was counted."""
    counted = [call for call in calls if call.usage.input_tokens]
    if not counted:
        return None
    lanes = _by_lane(counted)
    tokens = Scale.counting_to(max(call.usage.input_tokens or 0 for call in counted))
    last_turn = max(2, *map(len, lanes.values()))
    turns = Scale(1, last_turn)
    marked_turns = sorted({1, (1 + last_turn) // 2, last_turn})
    plot = Plot(
        "Input tokens, turn by turn",
        x_ticks=[Tick(turns.from_left(turn), f"turn {turn:,}") for turn in marked_turns],
        y_ticks=tokens.y_ticks(show_count),
    )
    for lane, lane_calls in lanes.items():
        dots = [
            Dot(
                x=turns.from_left(turn),
                y=tokens.from_top(call.usage.input_tokens or 0),
                colour=colours(lane),
                title=_input_title(turn, call),
                is_hollow=not call.usage.cache_read_tokens,
            )
            for turn, call in _thinned(list(enumerate(lane_calls, 1)))
        ]
        plot.dots += dots
        plot.lines += [Line(a.x, a.y, b.x, b.y, a.colour) for a, b in pairwise(dots)]
    return plot


def _input_title(turn: int, call: Call) -> str:
    title = f"{call.lane}, turn {turn:,}: {call.usage.input_tokens:,} tokens"
    if call.usage.cache_read_tokens:
        title += f", {call.usage.cache_read_tokens:,} of them cached"
    return title


def _by_lane(calls: Sequence[Call]) -> dict[str, list[Call]]:
    lanes = defaultdict(list)
    for call in calls:
        lanes[call.lane].append(call)
    return {lane: lanes[lane] for lane in sorted(lanes, key=lane_order)}


def _thinned(items: list[T]) -> list[T]:
    """Return evenly spaced items, always with the last, which shows how the case ended."""
    step = math.ceil(len(items) / _MAX_MARKS)
    return items[::-step][::-1]


# Score against cost


class Point(NamedTuple):
    """A candidate on the plot and in its table."""

    candidate: Candidate
    source: str  # its run, or its value of the tag
    arm: str  # as it is shown, or "" where its source has only one
    side: str  # its parameter in a comparison
    address: str | None = None
    is_best: bool = False


def score_plot(ranked: Sequence[Point]) -> Plot | None:
    """Plot a dot for each point, labelled with its rank, and join the best trade-offs by a line."""
    points = {rank: each for rank, each in enumerate(ranked, 1) if each.candidate.is_plotted}
    plotted = [each.candidate for each in points.values()]
    if not plotted:
        return None
    costs = [each.cost_and_score[0] for each in plotted]
    is_logarithmic = 0 < min(costs) * _LOGARITHMIC_FROM < max(costs)
    if is_logarithmic:
        x_scale = Scale(math.floor(math.log10(min(costs))), math.ceil(math.log10(max(costs))))
        x_ticks = x_scale.x_ticks(lambda exponent: show_usd(round(10**exponent)))
    else:
        x_scale = Scale.counting_to(max(costs))
        x_ticks = x_scale.x_ticks(lambda nanousd: show_usd(round(nanousd)))
    y_scale = _score_scale([each.cost_and_score[1] for each in plotted])

    dots = {}
    for rank, point in points.items():
        each = point.candidate
        cost, score = each.cost_and_score
        figures = f"{show_mean(each.scores)} at {show_figure(each.cost_per_case)} a case"
        dots[rank] = Dot(
            x=x_scale.from_left(math.log10(cost) if is_logarithmic else cost),
            y=y_scale.from_top(score),
            colour=_point_colour(point),
            title=f"{each.name}: {figures}",
            radius=6,
            is_hollow=not each.is_exact,
            address=point.address,
        )

    best = sorted((dots[rank] for rank in dots if points[rank].is_best), key=lambda dot: dot.x)
    ranks = {dot: [str(rank)] for rank, dot in dots.items()}
    names = ranks | {
        dots[rank]: [_name_of(rank, point), str(rank)]
        for rank, point in points.items()
        if point.is_best or len(points) <= _MAX_NAMED_DOTS
    }
    return Plot(
        "Mean score against cost per case" + (", on a logarithmic scale" if is_logarithmic else ""),
        height_px=300,
        x_ticks=x_ticks,
        y_ticks=y_scale.y_ticks("{:.4g}".format),
        lines=[Line(a.x, a.y, b.x, b.y, "best") for a, b in pairwise(best)],
        dots=list(dots.values()),
        labels=_placed(names, "wide") + _placed(ranks, "slim"),
    )


def _point_colour(point: Point) -> str:
    if not point.candidate.scores.is_complete:
        return "partial"
    return "best" if point.is_best else "ink"


def _score_scale(scores: Sequence[float]) -> Scale:
    """Return a scale around the scores, rounded to a tenth of their order of magnitude."""
    bounded = [min(max(score, -_MAX_SCORE), _MAX_SCORE) for score in scores]
    largest = max(1, *map(abs, bounded))
    step = 10.0 ** math.ceil(math.log10(largest)) / 10
    low = math.floor(min(bounded) / step) * step
    high = math.ceil(max(bounded) / step) * step
    if low == high:
        return Scale(low - step, high + step)
    return Scale(low, high)


def _name_of(rank: int, point: Point) -> str:
    """Return a label. A long name loses its middle, since arms often differ only at their ends."""
    name = point.arm or point.source
    if len(name) > _MAX_LABEL_LENGTH:
        half = _MAX_LABEL_LENGTH // 2
        name = f"{name[: half - 1]}…{name[-half:]}"
    return f"{rank}. {name}"


class _Box(NamedTuple):
    """The room that a label or a dot takes."""

    left: float
    width: float
    middle: float  # from the top

    def overlaps(self, other: "_Box") -> bool:
        is_level = abs(self.middle - other.middle) < _LABEL_HEIGHT
        return is_level and -other.width < other.left - self.left < self.width


def _placed(texts: dict[Dot, list[str]], screen: str) -> list[Label]:
    """Label each dot with the first of its texts that fits above or below it, if any does."""
    character = _CHARACTER_WIDTHS[screen]
    taken = [_Box(dot.x - character, 2 * character, dot.y) for dot in texts]
    labels = []
    for dot, choices in texts.items():
        for text, offset in product(choices, (-_LABEL_OFFSET, _LABEL_OFFSET)):
            width = character * len(text)
            left = min(max(dot.x - width / 2, -character), 100 + character - width)
            box = _Box(left, width, dot.y + offset)
            if not any(map(box.overlaps, taken)):
                taken.append(box)
                labels.append(
                    Label(left + width / 2, box.middle + _LABEL_OFFSET, text, f"label {screen}")
                )
                break
    return labels
