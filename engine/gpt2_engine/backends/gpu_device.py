"""The part of the Triton backend that only a GPU can run: its stream, its graphs and its memory."""

import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from gpt2_kernels.gpu.launch import Launcher
from gpt2_kernels.machine import usable_memory

_CAPTURE = threading.Lock()  # torch allows one capture at a time in a process


class Device:
    """The CPU under Triton's interpreter, which has no streams and no graphs."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.name = "the CPU, interpreted"
        self.launch = Launcher()

    def free_memory(self) -> int:
        return usable_memory()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Surrounds all work, on whichever thread. Tensors made inside may be written on any other."""
        with torch.inference_mode(False), torch.no_grad():
            yield

    def repeat(self, key: Hashable, work: Callable[[], object], times: int = 1) -> None:
        """`work` only launches kernels, allocates nothing, and launches the same ones for the same key."""
        for _ in range(times):
            work()


class CudaDevice(Device):
    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.name = torch.cuda.get_device_name(place)
        self.launch = Launcher(overlap=torch.cuda.get_device_capability(place) >= (9, 0))
        self._stream = torch.cuda.Stream(place)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._process = os.getpid()

    def free_memory(self) -> int:
        idle = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + idle

    @contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"this engine is on {self.place}, and CUDA does not survive a fork; "
                "start workers with multiprocessing's 'spawn' method, or use device='cpu'"
            )
        with super().current(), torch.cuda.device(self.place), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()

    def repeat(self, key: Hashable, work: Callable[[], object], times: int = 1) -> None:
        if key not in self._graphs:
            work()  # compiles and loads the kernels, which a capture may not do
            self._graphs[key] = _capture(work)
            times -= 1
        for _ in range(times):
            self._graphs[key].replay()


def _capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with _CAPTURE:
        collecting = gc.isenabled()
        gc.disable()  # collecting another engine's graph on this thread would void the capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using CUDA
            try:
                work()
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
    return graph
