"""Starting and watching the processes of a run."""

from shoal.launch._processes import environment_of_one, launch
from shoal.launch._signals import STOPPED, ignore_signals, listen_for_signals, requests
from shoal.launch._worker import Failure, hand_over, has_launcher

__all__: list[str] = []
