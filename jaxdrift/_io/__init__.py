"""Reading and writing files: NetCDF results, CSV tables and TOML experiments."""
