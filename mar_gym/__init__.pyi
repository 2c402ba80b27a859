from . import agents as agents
from . import benchmarks as benchmarks
from . import solvers as solvers
from .common.errors import InputError as InputError
from .common.parallel import Pool as Pool
from .envs.pettingzoo import SessionsEnv as SessionsEnv
from .problem.delays import Delays as Delays
from .problem.delays import standard_delays as standard_delays
from .problem.instance import Instance as Instance
from .problem.instance_io import load_instance as load_instance
from .problem.instance_io import save_instance as save_instance
from .problem.network import Network as Network
from .problem.requests import Requests as Requests
from .problem.slot import Slot as Slot
from .rendering.viewer import save_map as save_map
from .scenarios.config import Scenario as Scenario
from .scenarios.description import describe_scenario as describe_scenario
from .scenarios.description import write_scenario_template as write_scenario_template
from .scenarios.instance_directory import write_instances as write_instances
from .scenarios.loader import load_scenario as load_scenario
from .scenarios.presets import PRESETS as PRESETS
from .scenarios.world import World as World
from .scenarios.world import make_world as make_world
from .simulator.types import DELAY_UNIT_MS as DELAY_UNIT_MS

__version__: str
