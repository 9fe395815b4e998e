import sys


def run() -> None:
    # Claude Code asks on every redraw and prompt, and the command line would take longer to load than the answer does.
    match sys.argv[1:]:
        case ["statusline"] | ["statusline", "--follow", _] if not sys.stdin.isatty():
            from better_compact.hosts.claude_code.statusline import draw

            draw(*sys.argv[3:])
            return
        case ["claude", "--trim"]:
            from better_compact.hosts.claude_code.trimming import answer

            print(answer(sys.stdin.buffer.read()))
            return

    import runpy

    from better_compact.cli import main
    from better_compact.cli.terminal import speak_utf8

    # How a plugin starts its child when the interpreter that it was installed with has moved.
    if len(sys.argv) == 3 and sys.argv[1] == "--plugin" and sys.argv[2].startswith("better_compact.hosts."):
        module = sys.argv.pop()
        del sys.argv[1]
        runpy.run_module(module, run_name="__main__")
        return
    speak_utf8()
    main(prog_name="better-compact")


if __name__ == "__main__":
    run()
