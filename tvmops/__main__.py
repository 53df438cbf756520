from tvmops.cli import main

main(prog_name="tvmops")
