"""Starting and watching the processes of a run."""

from shoal.launch._log import as_log
from shoal.launch._processes import launch
from shoal.launch._signals import (
    STOPPED,
    ignore_signals,
    interrupt_on_signals,
    listen_for_signals,
    requests,
    save_as_an_orphan,
)
from shoal.launch._warm import warm
from shoal.launch._worker import Failure, hand_over, has_launcher

__all__: list[str] = []
