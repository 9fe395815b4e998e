from better_compact.cli import main

main(prog_name="better-compact")
