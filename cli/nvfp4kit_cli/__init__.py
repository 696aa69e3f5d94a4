"""The `nvfp4kit` command. Commands import the library in their bodies, so `--help` needs no torch."""
