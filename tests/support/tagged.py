"""Histories in which every text has a tag, so that a test can tell whose it is wherever it turns up."""


def output_of(tag, number=0):
    return "\n".join(f"{tag}{number} batch {line}: row {line * 7} was imported" for line in range(60))


def step(id, command, output, said=""):
    call = {"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}}
    result = {"type": "tool_result", "tool_use_id": id, "content": output}
    spoken = [{"type": "text", "text": said}] if said else []
    return [{"role": "assistant", "content": [*spoken, call]}, {"role": "user", "content": [result]}]


def work(tag, count=6, start=0):
    numbers = range(start, start + count)
    return [message for n in numbers for message in step(f"call_{n}", f"./job {n}", output_of(tag, n))]


def task(tag, count=6):
    return [{"role": "user", "content": "Run every job."}, *work(tag, count)]
