from .api import Evaluation as Evaluation
from .api import evaluate as evaluate
from .demo import run_demo as run_demo
from .performance.suite import measure_speed as measure_speed
from .replay import save_replay as save_replay
from .reporting.tensorboard import training_board as training_board
from .studies.runner import run_study as run_study
