"""Toy, an agent that reads files. It knows nothing of Better Compact, but runs any plugin in ~/.toy/plugins.

From examples/: OPENAI_API_KEY=... python -m toy_host.program "What does this project do?"
"""

import json
import os
import runpy
import sys
import uuid
from pathlib import Path

import openai
from project_files import READ_FILE, read_file


class Toy:
    def __init__(self) -> None:
        self.session, self.model = uuid.uuid4().hex, os.environ.get("MODEL", "gpt-5.5")
        self.window, self.usage = int(os.environ.get("WINDOW", 200_000)), None
        self.tools = [(READ_FILE, lambda arguments: read_file(**arguments))]
        self.before_request = lambda history: history

    def answer(self, question: str) -> str:
        client, history = openai.OpenAI(), [{"role": "user", "content": question}]
        tools = [{"type": "function", "function": definition} for definition, _ in self.tools]
        run = {definition["name"]: function for definition, function in self.tools}
        while True:
            reply = client.chat.completions.create(model=self.model, messages=self.before_request(history), tools=tools)
            message, self.usage = reply.choices[0].message, reply.usage.prompt_tokens
            history.append(message.to_dict())
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = run[call.function.name](json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    toy = Toy()
    for plugin in sorted(Path.home().glob(".toy/plugins/*.py")):
        runpy.run_path(str(plugin))["register"](toy)
    print(toy.answer(" ".join(sys.argv[1:])))
