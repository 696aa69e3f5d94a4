"""The `nvfp4kit` command. It imports the library late, so that `--help` needs no torch."""
