"""Starting and watching the processes of a run."""

from shoal.launch.log import as_log
from shoal.launch.processes import launch
from shoal.launch.signals import (
    STOPPED,
    ignore_signals,
    interrupt_on_signals,
    listen_for_signals,
    requests,
    save_as_an_orphan,
)
from shoal.launch.warm_start import warm
from shoal.launch.worker import Failure, hand_over, has_launcher

__all__: list[str] = []
