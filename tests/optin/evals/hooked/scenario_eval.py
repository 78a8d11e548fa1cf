import asyncio

import scenario
from shop import REQUESTS, USER, answer, in_thread, passes


class Agent(scenario.AgentAdapter):
    async def call(self, turn):
        return await in_thread(answer, turn.scenario_state.description)


class Judge(scenario.AgentAdapter):
    role = scenario.AgentRole.JUDGE

    async def call(self, turn):
        success = await in_thread(passes, turn.scenario_state.description)
        return scenario.ScenarioResult(success=success, messages=[])


async def main():
    agents = [Agent(), scenario.UserSimulatorAgent(model=f"openai/{USER}"), Judge()]
    script = [scenario.user(), scenario.agent(), scenario.judge()]
    runs = (
        scenario.run(f"refund {number}", request, agents, script=script, verbose=False)
        for number, request in enumerate(REQUESTS)
    )
    await asyncio.gather(*runs, return_exceptions=True)


asyncio.run(main())
