"""Only this package writes Zarr. Everything here blocks; docs/formats/store.md has the layout."""
