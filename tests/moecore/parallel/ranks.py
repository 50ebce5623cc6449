"""Real processes in one process group on loopback, which run one function after another."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

# The ranks are forked from one server, so that torch is imported once. CUDA does not survive a fork.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["pytest", "moecore.parallel", "torch.distributed.checkpoint.state_dict"])


def _serve(pipe, environment, backend, store, rank, size, timeout):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # Let several ranks share one card.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self, size, backend="gloo", timeout=60):
        self.size, self.backend, self.timeout = size, backend, timeout
        self.processes, self.pipes = [], []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            options = dict(os.environ), self.backend, f"{self.folder.name}/store", rank, self.size, self.timeout
            self.processes.append(_context.Process(target=_serve, args=(theirs, *options), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def send(self, function, *arguments):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))

    def run(self, function, *arguments):
        """Each rank's result. After a failure on any, the next call gets new processes."""
        self.send(function, *arguments)
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, self.timeout + 60)
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
                failure, results[ready[0]] = ready[0].recv()
                assert failure is None, f"rank {self.pipes.index(ready[0])}: {failure}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []
