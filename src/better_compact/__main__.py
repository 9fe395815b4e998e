import gc
import os
import sys


def run() -> None:
    """The program. A quarter of a compaction's time would go into freeing memory that the exit frees anyway."""
    is_brief = sys.argv[1:2] == ["compact"]
    if is_brief:
        gc.disable()
    from better_compact.cli import main

    try:
        main(prog_name="better-compact")
    except SystemExit as end:
        if is_brief and not end.code:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
        raise


if __name__ == "__main__":
    run()
