"""Joins a JavaScript host to one long-lived Python child. docs/bridge.md has the protocol.

A host has a module that is run as the child:

    class Facts(Event):
        window: int

    def methods(sessions: Mirrors) -> dict[str, Method]:
        def prepare(request: Request) -> dict[str, Any]:
            with sessions.synced(request) as session:  # takes its lock, and applies the delta
                loaded = source.load()
                session.configure(loaded.settings.options, loaded, lent=session.hosts_model)
                outcome = session.prepare(HostState(window=request.read(Facts).window, now=time.time()))
                return {"patches": session.changes_to(outcome.patches), "warnings": outcome.report.warnings}

        return {"prepare": prepare}  # `hello`, `recall` and `close` are there already

    if __name__ == "__main__":
        serve(SHIM, FORMAT, methods)

`SHIM = Shim(that module's name, the folder of its .mjs files)`. `SHIM.install(folder)` copies those files next to the
client, `bridge.mjs`, and to `installed.mjs`, which pins the interpreter. The shim then does:

    const bridge = new Bridge(installed, { handlers: { summarize }, onProblem });
    const { messages, result } = await bridge.transform("prepare", { session, project }, history);  // never throws
    const { text, images } = await bridge.call("recall", { session, project, arguments });

For hand-over notes, the child passes `own_model=session.own_model` to `prepare`, and the shim adds the handler
`repeat({ session, messages, prompt, progress }, signal)`. It shows `progress`, sends `messages` as it sent the last
request, and answers as `summarize` does. No call's deadline runs out meanwhile.
"""
