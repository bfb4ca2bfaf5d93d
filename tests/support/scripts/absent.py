"""Rank 1 enters `main_process_first`. With the argument `never`, rank 0 does not come."""

import logging
import sys
import time

from accelerate import PartialState
from common import RANK

logging.basicConfig(level=logging.DEBUG)
logging.debug("the script's own line")
state = PartialState(cpu=True)
if RANK == 0 and "never" in sys.argv:
    time.sleep(600)
with state.main_process_first():
    pass
state.wait_for_everyone()
state.destroy_process_group()
