"""Small edits to JSON and safetensors files."""

import json


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


def update(path, **fields):
    write(path, {**json.loads(path.read_text()), **fields})


def manifest(folder, model, name="case", case=None, **fields):
    case = {"name": name, "prompt": "Hello", "max_new_tokens": 2, **(case or {})}
    return write(folder / f"{name}.json", {"hf_id": str(model), "testcases": [case], **fields})


def header(model, change):
    """Lets `change` edit the table of tensors, and appends the bytes that it returns."""
    path = model / "model.safetensors"
    stored = path.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    table = json.loads(stored[8:end])
    more = change(table, len(stored) - end) or b""
    text = json.dumps(table).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + stored[end:] + more)


def add_tensor(model, name):
    def add(table, end):
        table[name] = {"dtype": "F32", "shape": [1], "data_offsets": [end, end + 4]}
        return bytes(4)

    header(model, add)
