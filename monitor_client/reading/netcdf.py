"""Writes xarray's trees as netCDF, which has fewer types than a run."""

import json
from collections.abc import Mapping
from typing import Any

from monitor_core import extras

with extras.needed("xarray"):
    import xarray as xr


_NESTED = dict, list, tuple, bool, type(None)


class RunTree(xr.DataTree):  # type: ignore[no-untyped-call]
    """A DataTree that can be saved as netCDF, although its attributes are nested."""

    __slots__ = ()

    def to_netcdf(self, *arguments: Any, **options: Any) -> Any:
        """As xarray's, with an attribute that is no number or text written as JSON."""
        if options.setdefault("engine", "h5netcdf") == "h5netcdf":
            with extras.needed("xarray"):
                import h5netcdf  # noqa: F401
                import h5py  # noqa: F401
        nodes = {path: _plain(node.to_dataset()) for path, node in self.subtree_with_keys}
        return xr.DataTree.from_dict(nodes).to_netcdf(*arguments, **options)


def groups_of(data: Any) -> dict[str, xr.Dataset]:
    """Of a DataTree, a Dataset or the InferenceData of ArviZ 0.x, by path. The root's is empty."""
    if isinstance(data, xr.DataTree):
        return {node.path.strip("/"): node.to_dataset() for node in data.subtree}
    if isinstance(data, xr.Dataset):
        return {"": data}
    return {"": xr.Dataset(attrs=data.attrs)} | {name: data[name] for name in data.groups()}


def _plain(data: xr.Dataset) -> xr.Dataset:
    wider = {key: x.astype("float32") for key, x in data.data_vars.items() if x.dtype == "float16"}
    data = data.assign(wider)
    data.attrs = _flat(data.attrs)
    return data


def _flat(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, _NESTED) else value
        for key, value in attributes.items()
    }
