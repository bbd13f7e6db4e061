from fastphys.cli import main

main(prog_name="fastphys")
