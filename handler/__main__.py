from handler.cli import main

main(prog_name="spot-handler")
