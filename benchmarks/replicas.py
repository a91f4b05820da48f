"""What replicas cost beside one process: the rate, the front's processor time, and the traffic, for each token."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from common import parser, print_setting, print_table
from servers import canter_serve, events, serving

HEADS = ["Replicas", "Streams", "Tokens/s", "Frontend's CPU, µs", "Loopback bytes", "Loopback packets"]


def counters(front):
    """The traffic is the whole machine's, the client's included, so subtract the row without replicas."""
    interfaces = psutil.net_io_counters(pernic=True)
    loopback = interfaces.get("lo") or interfaces["lo0"]
    return time.perf_counter(), sum(front.cpu_times()[:2]), loopback.bytes_sent, loopback.packets_sent


def measure(front, port, streams, tokens):
    def answer(seed):
        body = {"prompt": f"Chapter {seed}.", "seed": seed, "max_tokens": tokens, "ignore_eos": True}
        return list(events(port, "/v1/completions", **body))

    before = counters(front)
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(answer, range(streams)))
    seconds, cpu, sent, packets = ((b - a) / (streams * tokens) for a, b in zip(before, counters(front), strict=True))
    return [1 / seconds, round(cpu * 1e6), round(sent), f"{packets:.2f}"]


def main():
    made = parser(__doc__, rounds=False)
    made.set_defaults(threads=1)
    made.add_argument("--replicas", type=int, nargs="+", default=[0, 1, 2], help="0 is one process, without Ray")
    made.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    made.add_argument("--tokens", type=int, default=256, help="in each answer")
    arguments = made.parse_args()
    for model in arguments.models:
        rows = []
        for replicas in arguments.replicas:
            flags = ["--lookahead", "off", *(["--replicas", replicas] if replicas else [])]
            with serving([*canter_serve(model, arguments.threads), *flags]) as (process, port):
                front = psutil.Process(process.pid)
                measure(front, port, 2, 8)
                for streams in arguments.streams:
                    rows.append([replicas or "none", streams, *measure(front, port, streams, arguments.tokens)])
        print_table(
            f"{model.name}, for each token. Without replicas the front's process holds the engine.", HEADS, rows
        )
    print_setting(arguments.threads)


if __name__ == "__main__":
    main()
