"""An agent, a verifier and an empty sandbox, with which Harbor runs a whole job and starts no container."""

import json
import uuid

from harbor.agents.base import BaseAgent
from harbor.agents.installed.base import UnknownApiError
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.llms.lite_llm import LiteLLM
from harbor.models.trajectories import Agent, Step, Trajectory
from harbor.models.verifier.result import VerifierResult
from harbor.verifier.base import BaseVerifier


class Sandbox(BaseEnvironment):
    @staticmethod
    def type():
        return "empty"

    def _validate_definition(self):
        pass

    async def exec(self, *_, **__):
        return ExecResult(return_code=0)

    async def start(self, *_, **__):
        pass

    stop = upload_file = upload_dir = download_file = download_dir = start


class Clerk(BaseAgent):
    """Sends Harbor's session id as mini-swe-agent does, one of its own as Claude Code does, or none."""

    def __init__(self, *arguments, session, **options):
        super().__init__(*arguments, **options)
        self._session = session

    @staticmethod
    def name():
        return "clerk"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        session = {"harbors": self.session_id, "own": str(uuid.uuid4()), "none": None}[self._session]
        reply = await LiteLLM(self.model_name, session_id=session).call(instruction)
        step = Step(step_id=1, source="agent", message=reply.content)
        trajectory = Trajectory(session_id=session, agent=Agent(name="clerk", version="1"), steps=[step])
        (self.logs_dir / "trajectory.json").write_text(json.dumps(trajectory.to_json_dict()))
        if "order 4" in instruction:
            raise UnknownApiError("Harbor verifies this trial, but does not count its reward")


class Checker(BaseVerifier):
    async def verify(self):
        trajectory = json.loads((self.trial_paths.agent_dir / "trajectory.json").read_text())
        reward = json.loads(trajectory["steps"][0]["message"])["score"]
        return VerifierResult(rewards={"brevity": 0.25, "reward": reward})
