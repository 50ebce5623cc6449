"""Real processes in one process group on loopback, for functions and for whole scripts."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import tempfile
import traceback

import torch
import torch.distributed as dist

# The ranks are forked from one server, so that torch is imported once. CUDA does not survive a fork.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["tests.preloaded"])
# With these and an NCCL_HOSTID of its own, each rank can use the same card.
_ON_ONE_CARD = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}


def _share_the_cores():
    torch.set_num_threads(1)
    # gloo's thread spins on a lock that the thread it interrupted holds. Under this policy it interrupts none.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(pipe, environment, backend, store, rank, size, timeout):
    os.environ.update(environment, **_ON_ONE_CARD, NCCL_HOSTID=f"rank{rank}")
    _share_the_cores()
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


def _run_script(environment, folder, output, command):
    os.environ.update(environment)
    os.chdir(folder)
    _share_the_cores()
    for stream in 1, 2:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    sys.argv[:] = command
    sys.path.insert(0, os.path.dirname(command[0]))
    runpy.run_path(command[0], run_name="__main__")


@contextlib.contextmanager
def launched(size, output, *command):
    """The processes of a script, with the store and the variables that torchrun gives them. They print to a file."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_USE_AGENT_STORE": True}
    processes = []
    try:
        for rank in range(size):
            variables = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            environment = {name: str(value) for name, value in variables.items()}
            arguments = environment, os.getcwd(), output, [str(part) for part in command]
            process = _context.Process(target=_run_script, args=arguments)
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_script(size, output, *command):
    """What the ranks of a script print. All of them must succeed."""
    with launched(size, output, *command) as processes:
        running = {process.sentinel: process for process in processes}
        while running:
            ended = multiprocessing.connection.wait(running, 300)
            assert ended, f"the ranks hang: {output.read_text()}"
            (process := running.pop(ended[0])).join()
            assert process.exitcode == 0, output.read_text()
    return output.read_text()


def torchrun(size, *command):
    """What a script prints under torchrun itself. Each rank takes the card for its own."""
    alone = 'NCCL_HOSTID=rank$RANK LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 exec "$@"'
    launcher = "-m", "torch.distributed.run", "--local-addr=127.0.0.1", f"--nproc-per-node={size}", "--no-python"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    finished = subprocess.run(
        [sys.executable, *launcher, *rendezvous, "sh", "-c", alone, "sh", sys.executable, *command],
        env=os.environ | _ON_ONE_CARD,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
