"""Prints how many compilers this machine can run at once: one per core, if each then has the memory it may need."""

import os
from pathlib import Path

BYTES_PER_JOB = 3 << 30


def container_limit(name: str) -> list[int]:
    """The numbers in a cgroup file. There are none outside a container, or where it sets no limit."""
    file = Path("/sys/fs/cgroup", name)
    words = file.read_text().split() if file.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def count_jobs() -> int:
    cores = len(os.sched_getaffinity(0))
    if limit := container_limit("cpu.max"):
        quota, period = limit
        cores = min(cores, quota // period)
    memory = min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *container_limit("memory.max")])
    return max(1, min(cores, memory // BYTES_PER_JOB))


if __name__ == "__main__":
    print(count_jobs())
