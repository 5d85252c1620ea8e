"""Replay of a whole update, or a whole sampling loop, as one CUDA graph."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 3


class Graphed:
    """Calls `function(*inputs)`, as a CUDA graph when `generator` is on a GPU and plainly otherwise.

    Every call has the effect of exactly one call of `function`: the warm-up that compiles kernels and
    allocates state consists of the first real calls, and capturing runs nothing.

    `function` must keep all its state in device tensors, draw from `generator` alone and never wait for the
    device. Inputs keep their shapes from call to call, and the next call may overwrite the result.
    """

    def __init__(self, function: Callable[..., Tensor], generator: torch.Generator) -> None:
        self.function, self.generator = function, generator
        self.calls = 0
        self.stream = torch.cuda.Stream(generator.device) if generator.device.type == "cuda" else None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.stream is None:
            return self.function(*inputs)
        self.calls += 1
        with torch.cuda.device(self.stream.device):
            if self.calls <= WARM_UP_CALLS:
                return self._warm_up(self.stream, inputs)
            if self.calls == WARM_UP_CALLS + 1:
                self._capture(inputs)
            for static, given in zip(self.inputs, inputs, strict=True):
                static.copy_(given)
            self.graph.replay()
        return self.output

    def _warm_up(self, stream: torch.cuda.Stream, inputs: tuple[Tensor, ...]) -> Tensor:
        # On the stream that will capture: autograd and cuBLAS tie what they create to the current one.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            output = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        return output

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self.inputs = [given.clone() for given in inputs]
        self.graph = torch.cuda.CUDAGraph()
        self.graph.register_generator_state(self.generator)
        gc.collect()  # a dead graph that was collected during the capture would end it
        # By default another thread's CUDA call would end it too.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.output = self.function(*self.inputs)
