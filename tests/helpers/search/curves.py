"""Curves for the simulator, as CONCURRENCY:TTFT_MS:TPOT_MS/...

The measured ones are rounded from `silicon_sample.csv` in NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0).
"""

MEASURED = {
    "MiniMax-M2.5, B200, vLLM, 1k/1k": (
        "4:79:9.37/8:89:10.84/16:103:13.31/32:142:17.84/64:197:22.25/128:330:27.96/256:557:37.89/512:1292:54.9"
    ),
    "MiniMax-M2.5, B200, vLLM, 8k/1k": (
        "4:138:6.42/8:173:7.26/16:247:9.09/32:361:12.88/64:513:17.8/128:764:26.66/256:1394:44.25/512:2624:75.75"
    ),
    "MiniMax-M2.5, B300, vLLM, 8k/1k": "4:185:8.03/8:231:10.35/16:318:14.55/32:445:21.58/64:704:32.67/128:3445:51.82",
    "Qwen3.5-397B, B300, SGLang, 8k/1k": (
        "4:327:8.73/8:380:10.66/16:466:13.34/32:652:18.28/64:921:26.28/128:1459:40.23/256:2542:64.62"
    ),
    "DeepSeek-V3, B200, SGLang, 8k/1k": "4:317:9.15/8:369:11.62/16:646:14.94/32:998:21.2/64:1584:31.04/128:2629:49.95",
    "DeepSeek-V3, GB200, TensorRT-LLM, disaggregated, 1k/1k": (
        "4:131:6.35/8:146:6.68/16:214:7.49/32:227:8.44/64:301:10.02/128:421:11.88/256:783:14.54/564:2465:16.61"
    ),
}


def ttft_cliff(at):
    """Past this, requests queue."""
    return f"4:80:9/{at}:300:24/{at + 1}:6000:26/{3 * at}:30000:30"


def tpot_cliff(at):
    """Past this, requests are preempted."""
    return f"4:80:9/{at}:300:24/{at + 1}:400:70/{3 * at}:900:130"


def peak(at):
    """Past this, throughput falls."""
    return f"4:80:9/{at}:300:24/{2 * at}:700:75/{4 * at}:1500:260"


def scaled(curve, streams):
    """The same latencies at this many times the concurrency."""
    knots = (knot.partition(":") for knot in curve.split("/"))
    return "/".join(f"{float(level) * streams:g}:{latencies}" for level, _, latencies in knots)


def slow_start(until):
    """TTFT is over 5 s at low loads. It is 2 s at this concurrency, and 3 s at four times as much."""
    return (
        f"1:5600:12/{until // 4}:9000:15/{until // 2}:7300:17/{until}:2000:22/{4 * until}:3000:48/{8 * until}:6000:80"
    )


def throughput_cliff(at, slower):
    """Past this, TPOT is that many times as long, and TTFT goes on as before."""
    return f"4:80:6/{at}:{10 * at}:20/{at + 1}:{10 * at + 10}:{20 * slower}/{16 * at}:{160 * at}:{60 * slower}"
