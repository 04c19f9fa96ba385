"""An exported library in a container, whose files a test program finds in a folder of ours."""

import os
import subprocess

import pytest

from tests.export.host import export
from tests.native.test_sanitizers import MEMORY, STRICT

PROGRAM = r"""
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include "optgraph.h"

FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode) {
  return __real_fopen(strncmp(path, "/proc/self/", 11) ? path : path + 11, mode);
}

int main(void) {
  optgraph_state *state = optgraph_create(0);
  int threads = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(tasks));) threads += entry->d_name[0] != '.';
  closedir(tasks);
  optgraph_destroy(state);
  printf("%d", threads);
}
"""
# Lines that are cut short, that name other things, or that are too long for any path.
JUNK = f"\n - cgroup\n1 2 - cgroup2\nx - cgroup cgroup cpu\n1 2 3 / /{'x' * 9000} - cgroup2 a b\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core leaves nothing to limit")
@pytest.mark.needs("setarch")
def test_it_starts_no_more_threads_than_the_quota_allows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", " ".join(["gcc", *MEMORY, *STRICT]))
    export({"parameters": {"w": [1 << 17]}, "optimizer": "sgd"}, "step", "--cpu", "native")
    command = ["gcc", *MEMORY, "-Istep", "-xc", "-", "-xnone", "step/liboptgraph.a", "-lm"]
    subprocess.run([*command, "-pthread", "-Wl,--wrap=fopen"], input=PROGRAM, text=True, check=True)

    (tmp_path / "a b/job").mkdir(parents=True)
    mount = f"30 24 0:26 / {tmp_path}/a\\040b rw shared:4 - cgroup2 cgroup2 rw\n"
    (tmp_path / "mountinfo").write_text(JUNK + mount)
    (tmp_path / "cgroup").write_text(f"\n1\n2:\n3:cpu:/{'y' * 9000}\n0::/job\n")
    for quota, threads in (("max", "2"), ("50000", "1")):
        (tmp_path / "a b/cpu.max").write_text(f"{quota} 100000\n")
        assert subprocess.check_output(["setarch", "-R", "./a.out"], text=True) == threads
