"""Real gloo processes, each of which runs the functions that a test sends it.

They are killed, never shut down. Gloo's threads free a collective's tensors late and need the GIL for it, so a
process that destroys its group or exits just after a collective can deadlock or abort inside torch.
"""

import datetime
import multiprocessing.connection
import os
import socket
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120


def serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    while True:
        function, *arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            function(*arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class World:
    def __init__(self, size, folder):
        self.size, self.folder, self.processes, self.pipes = size, folder, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        context, store = multiprocessing.get_context("forkserver"), str(self.folder.mktemp("world") / "store")
        context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])  # imported once for all
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, *job):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send(job)
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            if failure := ready[0].recv() if ready else "the ranks hang":
                self.stop()  # the others may be waiting in a collective
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
