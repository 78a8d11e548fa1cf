"""The few kinds of panel that the dashboards use, and the frame around them."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.generator.queries import HALF_CENT, UNKNOWN, Dollars

Panel = stat.Panel | timeseries.Panel | table.Panel
AnyPanel = TypeVar("AnyPanel", stat.Panel, timeseries.Panel, table.Panel)
Steps = Sequence[tuple[float | None, str]]
Words = Mapping[str, tuple[str, str]]  # for a value, the text and the colour to show in its place

# Grafana's names for units.
USD = "prefix:$"  # currencyUSD would round $1,234.56 to $1.23K
SHARE = "percentunit"
COUNT = "locale"
SECONDS = "s"

# Grafana gives a missing value the first step's colour, so that step is never green.
PLAIN: Steps = ((None, "text"),)
WARN_ABOVE_ZERO: Steps = ((None, "text"), (1e-9, "orange"))
ALARM_ABOVE_ZERO: Steps = ((None, "text"), (1e-9, "red"))
FULLNESS: Steps = ((None, "text"), (0, "green"), (0.8, "orange"), (1, "red"))
TIME_LEFT: Steps = ((None, "text"), (0, "orange"), (3600, "text"))

# Blue, orange and green that stay apart under the common kinds of colour blindness.
_LANE_COLOURS = (("agent", "#0072B2"), ("judge", "#E69F00"), ("synthetic_user", "#009E73"), ("untagged", "#999999"))
_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
_DECIMALS = {USD: 2, SHARE: 0, SECONDS: 1, COUNT: 0}
_RUN_PAGE = {
    "title": "Open its page",
    "url": "${page:raw}/lanemeter/?run=${__value.raw:percentencode}",
    "targetBlank": True,
}


class Column(NamedTuple):
    heading: str
    query: str
    unit: str = COUNT
    words: Words | None = None
    steps: Steps = PLAIN
    width: int | None = None  # in pixels
    align: str | None = None


def _target(query: str, ref_id: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_SOURCE).expr(query).ref_id(ref_id)


def _with_frame(panel: AnyPanel, title: str, about: str, width: int, height: int) -> AnyPanel:
    return panel.title(title).description(about).datasource(_SOURCE).span(width).height(height)


def _properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items() if value is not None]


def _mappings(unit: str, words: Words | None = None) -> list[model.ValueMapping]:
    """Return the values that are shown as text. Among dollars, that is any that would falsely read as $0.00."""
    shown = dict(words or {})
    ranges = []
    if unit == USD:
        shown[str(UNKNOWN)] = ("unknown", "orange")
        tiny = model.DashboardRangeMapOptions(1e-10, HALF_CENT, model.ValueMappingResult("< $0.01"))
        ranges.append(model.RangeMap(tiny))
    results = {value: model.ValueMappingResult(text, colour) for value, (text, colour) in shown.items()}
    return [model.ValueMap(results), *ranges] if results else []


def _thresholds(steps: Steps) -> dashboard.ThresholdsConfig:
    thresholds = [model.Threshold(value, colour) for value, colour in steps]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def _colour_lanes(panel: AnyPanel) -> AnyPanel:
    """Give the standard lanes fixed colours, and other series a colour that follows their name."""
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
    for lane, colour in _LANE_COLOURS:
        fixed = model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})
        names = {"mode": "include", "names": [lane, f"{lane} p50", f"{lane} p95"]}
        panel.with_override(model.MatcherConfig("byNames", options=names), [fixed])
    return panel


def _colour_steps(panel: AnyPanel, steps: Steps) -> AnyPanel:
    panel.thresholds(_thresholds(steps))
    return panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _stat(title: str, about: str, query: str | Dollars, unit: str, legend: str) -> stat.Panel:
    panel = _with_frame(stat.Panel(), title, about, 4, 3).unit(unit).decimals(_DECIMALS[unit]).no_value("unknown")
    panel.mappings(_mappings(unit)).reduce_options(_last_value()).graph_mode(options.BigValueGraphMode.NONE)
    if isinstance(query, str):
        return panel.with_target(_target(query).instant().legend_format(legend))
    for ref_id, part in zip("AB", query, strict=True):
        panel.with_target(_target(part, ref_id).instant().legend_format(legend))
    return panel.override_by_query("B", _properties({"unit": "prefix:≥ $"}))


def single_stat(title: str, about: str, query: str | Dollars, unit: str, steps: Steps = PLAIN) -> stat.Panel:
    panel = _stat(title, about, query, unit, title).text_mode(options.BigValueTextMode.VALUE)
    return _colour_steps(panel, steps)


def named_stat(title: str, about: str, query: str, unit: str, steps: Steps, legend: str) -> stat.Panel:
    panel = _stat(title, about, query, unit, legend).text_mode(options.BigValueTextMode.VALUE_AND_NAME)
    return _colour_steps(panel, steps)


def state_tile(title: str, about: str, query: str, words: Words) -> stat.Panel:
    """Return a tile in the colour of its state. It is red if Prometheus itself does not answer."""
    panel = single_stat(title, about, query, COUNT, ((None, "red"),)).mappings(_mappings(COUNT, words))
    return panel.color_mode(options.BigValueColorMode.BACKGROUND_SOLID)


def by_lane(title: str, about: str, query: str | Dollars, unit: str, width: int = 8) -> stat.Panel:
    panel = _stat(title, about, query, unit, "{{lane}}").span(width).height(8).no_value("–")
    panel.text_mode(options.BigValueTextMode.VALUE_AND_NAME).orientation(options.VizOrientation.HORIZONTAL)
    panel.text(common.VizTextDisplayOptions().title_size(18).value_size(30))
    _colour_lanes(panel)
    return _colour_steps(panel, PLAIN)


def graph(
    title: str, about: str, lines: dict[str, str], unit: str, width: int = 12, exemplars: bool = False
) -> timeseries.Panel:
    """Return a graph over time. `lines` maps each legend to its query."""
    panel = _with_frame(timeseries.Panel(), title, about, width, 8).unit(unit).min(0).line_width(2).fill_opacity(0)
    # Without this, a line of zeros gets an axis up to 100, which as a share is 10,000%.
    panel.axis_soft_max(0.1 if unit == SECONDS else 1)
    if unit in (USD, COUNT):
        panel.decimals(_DECIMALS[unit])
    for ref_id, (legend, query) in zip(ascii_uppercase, lines.items(), strict=False):
        panel.with_target(_target(query, ref_id).range().legend_format(legend).exemplar(exemplars))
    legend_box = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    panel.legend(legend_box.placement(options.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    if any("{{lane}}" in legend for legend in lines):
        return _colour_lanes(panel)
    return panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))


def dash_lines(panel: timeseries.Panel, ref_id: str) -> timeseries.Panel:
    return panel.override_by_query(ref_id, _properties({"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}}))


def spend_columns(spend: Dollars) -> list[Column]:
    """Return the column of spend, after a narrow one that has ≥ beside each lower bound."""
    amount = f"({spend.plain}) or ({spend.lower_bound})"
    mark = f"0 * ({spend.plain}) or 0 * ({spend.lower_bound}) + 1"
    return [
        Column(" ", mark, words={"0": (" ", "text"), "1": ("≥", "orange")}, width=50),
        Column("Spend", amount, USD, align="left"),
    ]


def _table(title: str, about: str, headings: dict[str, str], hidden: Sequence[str]) -> table.Panel:
    """Return a table whose fields get the order and the names of `headings`. Each run links to its page."""
    panel = _with_frame(table.Panel(), title, about, 24, 7).no_value("–").min_width(70)
    arrange = {
        "excludeByName": dict.fromkeys(hidden, True),
        "indexByName": {name: place for place, name in enumerate(headings)},
        "renameByName": headings,
    }
    panel.with_transformation(model.DataTransformerConfig("merge", options={}))
    panel.with_transformation(model.DataTransformerConfig("organize", options=arrange))
    if "run" in headings:
        panel.override_by_name("Run", _properties({"links": [_RUN_PAGE]}))
    return _colour_steps(panel, PLAIN)


def label_table(title: str, about: str, labels: Sequence[str], columns: Sequence[Column], sort: str) -> table.Panel:
    """Return a table with a row for each set of `labels`, and the largest values of the column `sort` first."""
    by_ref_id = dict(zip(ascii_uppercase, columns, strict=False))
    headings = {label: label.capitalize() for label in labels}
    headings |= {f"Value #{ref_id}": column.heading for ref_id, column in by_ref_id.items()}
    panel = _table(title, about, headings, hidden=["Time"])
    for ref_id, column in by_ref_id.items():
        panel.with_target(_target(column.query, ref_id).instant().format(PromQueryFormat.TABLE))
        style = {
            "unit": column.unit,
            "decimals": _DECIMALS[column.unit],
            "mappings": _mappings(column.unit, column.words),
            "thresholds": _thresholds(column.steps).build(),
            "custom.cellOptions": {"type": "color-text"},
            "custom.width": column.width,
            "custom.align": column.align,
        }
        panel.override_by_name(column.heading, _properties(style))
    return panel.sort_by([common.TableSortByFieldState().display_name(sort).desc(True)])


def alert_table(title: str, about: str, query: str, words: Words) -> table.Panel:
    headings = {"alertname": "Problem", "run": "Run", "budget": "Budget", "lane": "Lane", "provider": "Provider"}
    panel = _table(title, about, headings, hidden=["Time", "Value"]).no_value("No alert is firing")
    panel.with_target(_target(query).instant().format(PromQueryFormat.TABLE))
    panel.override_by_field_type("string", _properties({"noValue": "–"}))
    style = {"mappings": _mappings(COUNT, words), "custom.cellOptions": {"type": "color-text"}, "custom.width": 240}
    return panel.override_by_name("Problem", _properties(style))


def _label_variable(name: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(name.capitalize()).datasource(_SOURCE)
    return variable.query(f"label_values({series}, {name})").refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def filter_by(name: str, series: str) -> dashboard.QueryVariable:
    everything = model.VariableOption(selected=True, text="All", value="$__all")
    variable = _label_variable(name, series).multi(True).include_all(True).all_value(".*").current(everything)
    return variable.sort(model.VariableSort.ALPHABETICAL_ASC)


def page_address() -> dashboard.TextBoxVariable:
    address = "http://127.0.0.1:4141"
    variable = dashboard.TextBoxVariable("page").label("Page address").default_value(address)
    variable.description("Where your browser finds `lanemeter serve`, for the links to runs.")
    return variable.current(model.VariableOption(text=address, value=address))


def board(name: str, about: str, panels: Sequence[Panel]) -> dashboard.Dashboard:
    built = dashboard.Dashboard(f"lanemeter / {name}").uid(f"lanemeter-{name.lower()}").description(about)
    built.tags(["lanemeter"]).time("now-3h", "now").refresh("30s").timezone("utc")
    built.tooltip(model.DashboardCursorSync.CROSSHAIR)
    siblings = dashboard.DashboardLink("lanemeter").type(model.DashboardLinkType.DASHBOARDS).tags(["lanemeter"])
    siblings.build().placement = None  # type: ignore[assignment]  # the SDK's default hides the links in a menu
    built.link(siblings.keep_time(True).include_vars(True))
    built.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    # Descending, so that lanemeter-demo is the one shown while the demo runs.
    job = _label_variable("job", "lanemeter_ledger_readable").sort(model.VariableSort.ALPHABETICAL_DESC)
    built.with_variable(job.description("The scrape job. Each ledger has its own."))
    built.with_variable(filter_by("lane", 'lanemeter_unknown_cost_calls_total{job="$job"}'))
    built.with_variable(filter_by("provider", 'lanemeter_calls_total{job="$job"}'))
    built.with_variable(filter_by("model", 'lanemeter_calls_total{job="$job", provider=~"$provider"}'))
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return built
