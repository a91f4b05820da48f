"""Time from a request for a model that has been unloaded to its first token, beside llama-server's router."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from common import CANTER, add_llama_cpp, llama_cpp_version, medians, parser, print_setting, print_table, times
from servers import HOST, events, posting, serving

PROMPT = "Why is the sky blue?"


def reload(port, name):
    start = time.perf_counter()
    events(port, "/v1/completions", model=name, prompt=PROMPT, max_tokens=1)
    seconds = time.perf_counter() - start
    with posting(port, "/models/unload", model=name):
        while status(port, name) != "unloaded":
            time.sleep(0.01)
    return {"seconds": seconds}


def status(port, name):
    with urlopen(f"http://{HOST}:{port}/models") as reply:
        return next(model["status"]["value"] for model in json.load(reply)["data"] if model["id"] == name)


def main():
    made = parser(__doc__)
    add_llama_cpp(made, required=True)
    made.add_argument("--context", type=int, default=4096, help="for both")
    given = made.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for model in given.models:
            Path(folder, model.name).symlink_to(model.absolute())
        ours = [*CANTER, "serve", *given.models, "--threads", given.threads, "--context", given.context]
        peer = [given.llama_cpp / "llama-server", "--models-dir", folder, "-t", given.threads, "-c", given.context]
        peer += ["--parallel", 1, "--fit", "off", "--offline", "--no-warmup"]
        with serving(ours) as (_, our_port), serving(peer) as (_, peer_port):
            for name in (model.stem for model in given.models):
                runners = {"Canter": partial(reload, our_port, name), "peer": partial(reload, peer_port, name)}
                for runner in runners.values():
                    runner()  # only later loads count
                canter, router = (result["seconds"] for result in medians(runners, given.rounds).values())
                rows.append([name, f"{canter:.2f}", f"{router:.2f}", times(router / canter)])
    print_table("Seconds to load again and answer:", ["Model", "Canter", "llama-server", "Canter's speed"], rows)
    print_setting(given.threads, [llama_cpp_version(given.llama_cpp)])


if __name__ == "__main__":
    main()
