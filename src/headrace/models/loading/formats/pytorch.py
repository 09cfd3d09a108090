"""PyTorch's `pytorch_model.bin` files. They need PyTorch, and no code in them is run."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace.backends.quantized import RowIndex
from headrace.backends.weight import StoredTensor
from headrace.contract.errors import ModelError
from headrace.system.extras import install_command
from headrace.system.json_files import unreadable
from headrace.system.row_files import RowFile


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    import zipfile

    try:
        import torch
    except ImportError:
        raise ModelError(
            f"{path.name} is a PyTorch file, and reading it needs PyTorch. Run "
            f"`{install_command('torch')}`, or use a checkpoint in safetensors."
        ) from None
    file = RowFile(path)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: _Tensor(file, name, tensor) for name, tensor in state.items()}
    except Exception as error:  # torch.load has no error type of its own
        raise unreadable(path, error) from None


class _Tensor(StoredTensor):
    def __init__(self, file: RowFile, name: str, tensor: Any) -> None:
        super().__init__(name, tuple(tensor.shape), str(tensor.dtype))
        self._file, self._tensor = file, tensor

    def read(self, rows: RowIndex, columns: slice) -> NDArray[Any]:
        import torch

        tensor = self._tensor.detach()
        if tensor.dtype == torch.bfloat16:  # which PyTorch cannot give to NumPy
            values = np.asarray(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
        else:
            values = np.asarray(tensor)
        with self._file.unchanged():  # a copy, since the values are a mapping of the file
            return np.array(values.reshape(self.matrix_shape)[rows, columns])
