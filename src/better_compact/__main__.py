from better_compact.cli import main


def run() -> None:
    main(prog_name="better-compact")


if __name__ == "__main__":
    run()
