"""What `import onnxruntime` finds in a new process that inherits the path from `install`."""

import sys

from tensorweld.onnx import install

del sys.modules[__name__]
install()
