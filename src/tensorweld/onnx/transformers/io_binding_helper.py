"""`TypeHelper`, with which optimum converts between the names of element types."""

from importlib import import_module
from typing import Any

from tensorweld.onnx.description import element_type
from tensorweld.onnx.session import InferenceSession


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return element_type(ort_type).dtype.type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return element_type(ort_type).code

    @staticmethod
    def ort_type_to_torch_type(ort_type: Any) -> Any:
        return getattr(import_module("torch"), element_type(ort_type).numpy_name)

    numpy_type_to_torch_type = ort_type_to_torch_type

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return element_type(str(torch_type).removeprefix("torch.")).dtype.type

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {x.name: x.type for x in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {x.name: x.type for x in ort_session.get_outputs()}[name]

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        values = ort_session.get_inputs() + ort_session.get_outputs()
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in values}
