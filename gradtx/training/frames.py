"""pandas data, as arrays."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from gradtx.trees import PyTree


def is_pandas(x: object) -> bool:
    return hasattr(x, "iloc")


def to_numpy(data: Any) -> np.ndarray:
    """A DataFrame or a Series as one array: of integers if it holds only those, else of floats."""
    dtypes = dict(data.dtypes) if data.ndim == 2 else {data.name: data.dtype}
    if unusable := [name for name, dtype in dtypes.items() if dtype.kind not in "biufc"]:
        raise TypeError(
            f"The columns {unusable} do not hold numbers. Encode them, as with pandas.get_dummies, "
            "or drop them."
        )
    dtype = np.result_type(*(getattr(each, "numpy_dtype", each) for each in dtypes.values()))
    if data.isna().any(axis=None):
        return data.to_numpy(np.result_type(dtype, np.float32), na_value=np.nan)  # type: ignore[no-any-return]
    return data.to_numpy(dtype)  # type: ignore[no-any-return]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["matrix", "integers"],
    meta_fields=["names", "flags"],
)
@dataclasses.dataclass(frozen=True)
class Frame:
    """The rows of a DataFrame. A loss function takes them as one matrix, or column by column."""

    matrix: Any
    integers: dict[int, Any]  # by position, the columns that a float might not hold exactly
    names: tuple[Hashable, ...]
    flags: tuple[int, ...]  # the positions of boolean columns

    @classmethod
    def of(cls, data: Any) -> Frame:
        kinds = [dtype.kind for dtype in data.dtypes]
        matrix = to_numpy(data)
        whole = [at for at, kind in enumerate(kinds) if kind in "iu" and matrix.dtype.kind == "f"]
        flags = tuple(at for at, kind in enumerate(kinds) if kind == "b")
        return cls(
            matrix, {at: to_numpy(data.iloc[:, at]) for at in whole}, tuple(data.columns), flags
        )

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return self.matrix[:, np.array([self._position(each) for each in name])]
        at = self._position(name)
        return (
            self.matrix[:, at] != 0
            if at in self.flags
            else self.integers.get(at, self.matrix[:, at])
        )

    def _position(self, name: Hashable) -> int:
        if name not in self.names:
            raise KeyError(f"The DataFrame has no column {name!r}. It has {list(self.names)}.")
        return self.names.index(name)


def is_frame(x: object) -> bool:
    return isinstance(x, Frame)


def as_matrices(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.matrix if is_frame(x) else x, batch, is_leaf=is_frame)
