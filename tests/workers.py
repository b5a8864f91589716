"""Real processes, joined in a process group, that many tests share: starting them takes seconds."""

import multiprocessing
import os
import pickle
import time
import traceback
from multiprocessing.connection import wait

# Workers are forks of one process that has imported these, and run nothing.
_PRELOADED = ["torch._dynamo", "torch.distributed.pipelining", "shoal.cli.train", "pytest"]


def _serve(environment, pipe):
    os.environ.clear()
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    while True:
        try:
            function, arguments = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = True, function(*arguments)
        except BaseException:
            reply = False, traceback.format_exc()
        # Plain pickle copies tensors, where the pipe's own would share their memory.
        pipe.send_bytes(pickle.dumps(reply))


class Workers:
    def __init__(self, size, folder):
        self.size, self._folder = size, folder
        self._pipes, self._processes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        shared = {
            **os.environ,
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
            "SHOAL_STORE": str(self._folder / f"store-{time.time_ns()}"),
        }
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            self._processes.append(context.Process(target=_serve, args=(environment, theirs)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments, timeout=120):
        """Call a module-level function on every rank, and return the results in rank order."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments)))
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()  # The others may be waiting in a collective.
            raise

    def _collect(self, deadline):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                passed, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert passed, f"rank {self._pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._pipes, self._processes = [], []
