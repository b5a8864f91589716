"""An all-to-all in two halves, so that other work can run between them, in backward too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.distributed import transport
from shoal.distributed.collectives import linked
from shoal.distributed.group import Group


class Exchange(NamedTuple):
    """Of send[0] rows to rank 0 and receive[0] from it, and so on."""

    send: Sequence[int]
    receive: Sequence[int]
    group: Group

    def back(self) -> "Exchange":
        return Exchange(self.receive, self.send, self.group)

    def start(self, rows: Tensor) -> Callable[[], Tensor]:
        """Send the rows off. The function that comes back waits for those that arrive.

        Backward sends their gradients off at that call, and waits for them at this one.
        """
        arriving = self._send(transport.dense(rows))
        sent = linked(rows, torch.detach, lambda grad: linked(grad, transport.wait, torch.clone))
        return lambda: linked(sent, lambda _: transport.wait(arriving), self._return)

    def _send(self, rows: Tensor) -> Tensor:
        return transport.start_all_to_all(rows, self.send, self.receive, self.group)

    def _return(self, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # For a second derivative.
            return self.back().start(grad)()
        return self.back()._send(transport.dense(grad))
