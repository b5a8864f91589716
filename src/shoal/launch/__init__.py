"""Starting and watching the processes of a run."""

from shoal.launch.caller import (
    IN_CALLER,
    KEEP,
    encoded,
    give_result,
    has_caller,
    jobs_from_caller,
    print_result,
    report_metrics,
    reward_in_caller,
    tell_caller,
)
from shoal.launch.job import Job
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
