
import json, os, struct, time
from pathlib import Path

def evaluate(ctx):
    call = {"run": ctx.run, "step": ctx.step, "tag": ctx.options.get("tag"), "pid": os.getpid()}
    call |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")}
    with open("calls.jsonl", "a") as calls:
        calls.write(json.dumps(call) + "\n")
    for hook in (Path("hook-all.py"), Path(f"hook-{ctx.step}.py")):
        if hook.exists():
            exec(hook.read_text(), globals() | {"ctx": ctx})
    content = (ctx.checkpoint / "model.safetensors").read_bytes()
    return {"value": struct.unpack("<f", content[-4:])[0] * ctx.options.get("factor", 1)}

def wait_for(name):
    deadline = time.monotonic() + 300
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.05)
