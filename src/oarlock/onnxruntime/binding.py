"""Inputs and outputs that are named once, and may lie in the caller's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.ir import Array
from oarlock.onnxruntime.errors import BadUse, BadValue
from oarlock.onnxruntime.values import OrtValue, array_at, require_host, unwrapped

if TYPE_CHECKING:
    from oarlock.onnxruntime.options import RunOptions
    from oarlock.onnxruntime.session import InferenceSession


class IOBinding:
    """A run reads the inputs where they lie, as they are then. Outputs keep the order of their binding."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._input_names = {x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        #: The caller's memory for each output, or None if each run is to allocate it.
        self._buffers: dict[str, Array | None] = {}
        self._outputs: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise BadUse(
                f"the model has no input {name!r}", f"it takes {', '.join(sorted(self._input_names))}"
            )
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_host(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_host(device_type)
        if buffer_ptr is None:
            self._buffers[name] = self._outputs[name] = None
        elif element_type is None or shape is None:
            raise BadValue(f"the buffer for {name!r} needs an element_type and a shape")
        else:
            self._buffers[name] = self._outputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [*map(OrtValue, self._outputs.values())]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [y.copy() if isinstance(y, np.ndarray) else y for y in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A run has finished when it returns."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        if not self._buffers:
            raise BadUse("no output is bound", hint="call bind_output for each that you want")
        results = dict(zip(self._buffers, self._session.run([*self._buffers], self._inputs, options)))
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        for name, buffer in buffers.items():  # all before any, so that a run that fails changes none
            y = results[name]
            if y.dtype != buffer.dtype or y.shape != buffer.shape:
                raise BadUse(
                    f"output {name!r} is {y.dtype}{list(y.shape)}, "
                    f"but its buffer is {buffer.dtype}{list(buffer.shape)}"
                )
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        self._outputs = results | buffers
