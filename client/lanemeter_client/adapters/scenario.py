"""The hooks for LangWatch Scenario. A case is a scenario, by its name."""

from lanemeter_client.hooks import Hook

_EXECUTOR = "scenario.scenario_executor:ScenarioExecutor"
_LANES = {"AGENT": "agent", "JUDGE": "judge", "USER": "synthetic_user"}

HOOKS = (
    Hook(f"{_EXECUTOR}.run", case=lambda names: names["self"].name, score="result.success"),
    Hook(f"{_EXECUTOR}._call_agent", lane=lambda names: _LANES[names["role"].name]),
)
