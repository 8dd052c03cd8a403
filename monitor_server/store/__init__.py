"""The only corner that knows Zarr. Everything here blocks; see docs/formats/store.md."""
