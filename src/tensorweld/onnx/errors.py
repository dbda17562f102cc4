"""The exceptions that ONNX Runtime's clients catch. Those that are raised are tensorweld's too."""

from tensorweld.errors import InputError, ModelError, TensorweldError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class _Status(TensorweldError, RuntimeError):
    """Around an I/O binding, ONNX Runtime raises a plain `RuntimeError`."""


class Fail(_Status): ...


class RuntimeException(_Status): ...


class InvalidArgument(_Status, InputError): ...


class NoSuchFile(_Status, ModelError): ...


class InvalidProtobuf(_Status, ModelError): ...


class InvalidGraph(_Status, ModelError): ...


class NotImplemented(_Status, UnsupportedError): ...


class EPFail(_Status): ...


class EngineError(_Status): ...


class ModelLoaded(_Status): ...


class NoModel(_Status): ...


# Which class ONNX Runtime raises for each of these depends on the operator, so they are of all.


class BadModel(InvalidGraph, Fail): ...


class NotSupported(NotImplemented, InvalidGraph, Fail): ...


class RunFailed(Fail, RuntimeException, InvalidArgument): ...


class MissingInput(InvalidArgument, ValueError): ...


class WrongType(InvalidArgument, TypeError): ...
