"""Times isobit and a peer's llama-bench on the same GGUF files, and prints the table in docs/performance.md."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SYNTHESIZER = ROOT.parent / "shared/tools/synth_gguf.py"
# Model, formats and layers.
STANDARD_FILES = [
    ("qwen3-0.6b", "BF16", 28),
    ("qwen3-0.6b", "Q8_0", 28),
    ("qwen3.5-4b", "Q4_K_M", 32),
    ("gemma3-27b", "Q5_K_M", 6),
    ("qwen3-30b-a3b", "Q4_K_M", 12),
]
SHORT_PROMPT = 8
BATCH = 8


@dataclass
class Run:
    output: str
    log: str
    seconds: float
    peak_bytes: int

    @property
    def report(self) -> Any:
        # The peer may print notices before its JSON.
        return json.loads(self.output[min(at for mark in ("{", "[\n") if (at := self.output.find(mark)) >= 0) :])


@dataclass
class Row:
    test: str
    ours: float
    basis: float
    basis_name: str
    target: float
    is_ceiling: bool = False

    def cells(self) -> list[str]:
        ratio = self.ours / self.basis
        is_met = ratio <= self.target if self.is_ceiling else ratio >= self.target
        target = f"{'at most ' if self.is_ceiling else ''}{self.target}{'' if is_met else ', **short**'}"
        return [self.test, f"{self.ours:.3g}", f"{self.basis:.3g} {self.basis_name}", f"{ratio:.2f}", target]


def standard_files() -> Iterator[Path]:
    for model, formats, layers in STANDARD_FILES:
        path = ROOT / "build/compare" / f"{model}-{layers}-layers-{formats}.gguf"
        if not path.exists():
            if not SYNTHESIZER.exists():
                sys.exit(f"{SYNTHESIZER} is missing; name the GGUF files to compare on")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".part")
            subprocess.run([sys.executable, SYNTHESIZER, model, formats, partial, f"--layers={layers}"], check=True)
            partial.rename(path)
        yield path


def seconds_to_read(path: Path) -> float:
    buffer = bytearray(1 << 20)
    start = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.threads = options.threads or self.limits()["threads"]

    def limits(self) -> Any:
        return self.run(ROOT / "build/bin/cpu_limits", *filter(None, [self.options.threads])).report

    def run(self, *words: object) -> Run:
        command = [*shlex.split(self.options.prefix), *map(str, words)]
        start = time.perf_counter()
        log = ROOT / "build/compare.log"
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=log.parent) as process,
        ):
            assert process.stdout is not None
            output = process.stdout.read().decode()
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{shlex.join(command)} failed:\n{log.read_text()[-2000:]}")
        return Run(output, log.read_text(errors="replace"), time.perf_counter() - start, usage.ru_maxrss << 10)

    def ours(self, path: Path, *flags: object, repeats: int | None = None) -> Run:
        return self.run(
            *(
                ROOT / "build/bin/isobit",
                "bench",
                path,
                "--json",
                "--device=cpu",
                f"--threads={self.threads}",
            ),
            *(f"--repeats={repeats or self.options.repeats}", f"--context={SHORT_PROMPT}"),
            *(f"--decode-tokens={self.options.decode_tokens}", *flags),
        )

    def peer(self, path: Path, prompt: int, generated: int) -> float:
        """Tokens per second, with or without repacking, whichever is faster."""
        command = [self.options.llama_bench, "-m", path, "-t", self.threads, "-fa", 1, "-o", "json"]
        command += ["-p", prompt, "-n", generated, "-r", self.options.repeats]
        reports = [self.run(*command, "-rtr", repack).report for repack in (0, 1)]
        return max(float(statistics.median_low(report[0]["samples_ts"])) for report in reports)

    def peer_batch(self, path: Path) -> float:
        """The lower of two speeds that both flatter the peer.

        llama-bench runs one sequence, and a prompt of eight tokens needs one row of logits and one state.
        llama-batched-bench, if it was built, gives each sequence the same token, and so the same experts.
        """
        as_prompt = self.peer(path, BATCH, 0)
        program = self.options.llama_bench.with_name("llama-batched-bench")
        if not program.exists():
            return as_prompt
        command = [program, "-m", path, "-t", self.threads, "-fa", "on", "-c", BATCH * 256, "-npp", 1, "-npl", BATCH]
        command += ["-ntg", min(self.options.decode_tokens, 16)]
        logs = [self.run(*command, *repack).log for repack in ([], ["-rtr"])]
        tables = [[line.split("|") for line in log.splitlines() if line.startswith("|")] for log in logs]
        column = [name.strip() for name in tables[0][0]].index("S_TG t/s")
        return min(as_prompt, max(float(table[-1][column]) for table in tables))

    def rows(self, path: Path) -> Iterator[Row]:
        prompt = self.options.prefill
        seconds_to_read(path)  # into the page cache
        # With a cache that just fits, all of it is in use.
        run = self.ours(path, f"--prefill={prompt}", "--max-num-seqs=1", f"--max-total-tokens={prompt + 64}")
        engine = run.report["engine"]
        is_bf16 = set(engine["weight_formats"].split(", ")) <= {"BF16", "F32"}
        speed = run.report["results"][0]["tokens_per_second"]
        yield Row(f"Prefill {prompt}", speed, self.peer(path, prompt, 0), "peer", 1.25 if is_bf16 else 1.5)

        limits = self.limits()  # anew, since a shared host's bandwidth drifts
        one, several = self.ours(path, f"--decode=1,{BATCH}").report["results"]
        yield Row("Decode x1", one["tokens_per_second"], self.peer(path, 0, self.options.decode_tokens), "peer", 1.15)
        yield Row("Decode x1, GB/s", one["gb_per_second"], limits["gb_per_second"], "limit", 0.85)
        yield Row(f"Decode x{BATCH}", several["tokens_per_second"], self.peer_batch(path), "peer", 2)

        if is_bf16:
            tflops = self.ours(path, f"--prefill={prompt}", "--dtype=float32").report["results"][0]["tflops"]
            yield Row("float32 prefill, GFLOP/s", 1e3 * tflops, 1e3 * limits["tflops"], "limit", 0.75)
        held = path.stat().st_size + engine["cache_bytes"]
        yield Row("Peak memory, GB", run.peak_bytes / 1e9, held / 1e9, "weights and cache", 1.1, is_ceiling=True)
        started = statistics.median(self.ours(path, "--prefill=1", repeats=1).seconds for _ in range(3))
        yield Row("First token, s", started, 1 + seconds_to_read(path), "reading, plus 1", 1, is_ceiling=True)


def absolute(path: str) -> Path:
    """Programs run in the build folder, since the peer leaves a log where it runs."""
    return Path(path).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=absolute, help="ik_llama.cpp's llama-bench, built for this machine")
    parser.add_argument("files", type=absolute, nargs="*", help="GGUF files (default: five with random weights)")
    parser.add_argument("--threads", type=int, help="default: one per core")
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prefix", default="", help="a command to run each program under, such as taskset")
    options = parser.parse_args()
    for path in [options.llama_bench, *options.files]:
        if not path.is_file():
            parser.error(f"{path} is not a file")

    comparison = Comparison(options)
    print("| File | Test | isobit | Against | Ratio | Target |\n|---|---|---|---|---|---|")
    for path in options.files or standard_files():
        for index, row in enumerate(comparison.rows(path)):
            print("|", " | ".join([path.stem if index == 0 else "", *row.cells()]), "|", flush=True)


if __name__ == "__main__":
    main()
