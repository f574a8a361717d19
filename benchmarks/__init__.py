"""Speed and precision, measured beside PyG and geoopt. Run `python -m benchmarks --help`."""
