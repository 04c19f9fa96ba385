/* The CPU quota of a container, from Linux's control groups of version 1 or 2.
 *
 * /proc/self/cgroup names the process's group, such as /docker/x/a. /proc/self/mountinfo tells where
 * the hierarchy is mounted, and which group is at its top, such as /docker/x. The group's folder is
 * then <mount point>/a, and a quota in it or in any folder above it, up to the mount point, holds.
 */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#ifdef __linux__

enum { LONGEST_PATH = 4096 };

static FILE *open_in(const char *folder, const char *name) {
  char path[LONGEST_PATH];
  int length = snprintf(path, sizeof path, "%s/%s", folder, name);
  return length > 0 && length < LONGEST_PATH ? fopen(path, "re") : NULL;
}

/* Reads the first two numbers of a file. Leaves those that it lacks as they are. */
static void read_numbers(const char *folder, const char *name, long long numbers[static 2]) {
  FILE *file = open_in(folder, name);
  for (int n = 0; file && n < 2; n++)
    if (fscanf(file, "%lld", &numbers[n]) != 1) break;
  if (file) fclose(file);
}

/* One group's quota in cores, rounded up. 0 if it has no such file, or "max" or -1 in it. */
static int64_t quota_in(const char *folder, bool is_version_2) {
  long long quota_and_period[3] = {0};
  if (is_version_2) {
    read_numbers(folder, "cpu.max", quota_and_period);
  } else {
    read_numbers(folder, "cpu.cfs_quota_us", quota_and_period);
    read_numbers(folder, "cpu.cfs_period_us", quota_and_period + 1);
  }
  long long quota = quota_and_period[0], period = quota_and_period[1];
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : 0;
}

static int64_t tighter(int64_t first, int64_t second) {
  return !first || (second && second < first) ? second : first;
}

/* Whether a list of controllers between commas has the one for quotas. */
static bool lists_cpu(char *controllers) {
  for (char *name; (name = strsep(&controllers, ","));)
    if (!strcmp(name, "cpu")) return true;
  return false;
}

/* Copies the process's group in one version's hierarchy to `group`. False if it has none. */
static bool find_group(const char *process, bool is_version_2, char group[static LONGEST_PATH]) {
  FILE *file = open_in(process, "cgroup");
  char *line = NULL;
  size_t room = 0;
  bool is_found = false;
  while (file && !is_found && getline(&line, &room, file) > 0) {
    char *path = line; /* A line is number:controllers:path. */
    strsep(&path, ":");
    char *controllers = strsep(&path, ":");
    if (!path || strlen(path) >= LONGEST_PATH) continue;
    is_found = is_version_2 ? !*controllers : lists_cpu(controllers);
    if (is_found) strcpy(group, strsep(&path, "\n"));
  }
  free(line);
  if (file) fclose(file);
  return is_found;
}

/* Undoes, in place, the octal escapes that mountinfo has for spaces and backslashes. */
static char *unescape(char *field) {
  char *to = field;
  for (const char *from = field; *from; to++) {
    bool is_escape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
    *to = is_escape ? (char)((from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0')) : *from;
    from += is_escape ? 4 : 1;
  }
  *to = 0;
  return field;
}

/* The tightest quota of a group and of those above it, as one mount shows them. */
static int64_t quota_in_mount(const char *group, const char *top, const char *mount_point,
                              bool is_version_2) {
  size_t top_length = strcmp(top, "/") ? strlen(top) : 0;
  if (strncmp(group, top, top_length)) return 0;
  const char *inner = group + top_length;
  if (*inner && *inner != '/') return 0;

  char folder[LONGEST_PATH];
  int length = snprintf(folder, sizeof folder, "%s%s", mount_point, inner);
  if (length < 0 || length >= LONGEST_PATH) return 0;
  int64_t quota = quota_in(folder, is_version_2);
  for (char *slash; (slash = strrchr(folder + strlen(mount_point), '/'));) {
    *slash = 0;
    quota = tighter(quota, quota_in(folder, is_version_2));
  }
  return quota;
}

/* A line is "id parent device top mount-point ... - type source controllers". */
static int64_t quota_in_line(const char *process, char *line) {
  char *tail = strstr(line, " - cgroup");
  if (!tail) return 0;
  *tail = 0;
  tail += strlen(" - ");
  char *type = strsep(&tail, " ");
  strsep(&tail, " ");
  char *controllers = strsep(&tail, "\n");
  bool is_version_2 = !strcmp(type, "cgroup2");
  if (!is_version_2 && !lists_cpu(controllers)) return 0;

  for (int skipped = 0; skipped < 3; skipped++) strsep(&line, " ");
  char *top = strsep(&line, " "), *mount_point = strsep(&line, " "), group[LONGEST_PATH];
  if (!mount_point || !find_group(process, is_version_2, group)) return 0;
  return quota_in_mount(group, unescape(top), unescape(mount_point), is_version_2);
}

int64_t optgraph_cpu_quota(const char *process) {
  FILE *mounts = open_in(process, "mountinfo");
  if (!mounts) return 0;
  char *line = NULL;
  size_t room = 0;
  int64_t quota = 0;
  while (getline(&line, &room, mounts) > 0) quota = tighter(quota, quota_in_line(process, line));
  free(line);
  fclose(mounts);
  return quota;
}

#else
int64_t optgraph_cpu_quota(const char *process) { return 0; }
#endif
