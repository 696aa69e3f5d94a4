from nvfp4kit_cli.main import main

main(prog_name="nvfp4kit")
