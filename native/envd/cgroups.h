/* A cgroup for each command: it stops a fork bomb, and shows whom the OOM killer struck. */
#pragma once

struct cgroup;

/* Returns a descriptor that is readable when stop_fork_bombs has work. */
int prepare_cgroups(void);
void stop_fork_bombs(void);
/* The limit on processes that a command has met, by its CAUSE_ flags. */
long limit_behind(int causes);

/* NULL if the workload has taken the hierarchy apart: the command then runs without one. */
struct cgroup *acquire_cgroup(void);
int cgroup_fd(const struct cgroup *cgroup);
/* Returns the CAUSE_ flags for what happened in it since it was acquired. */
int release_cgroup(struct cgroup *cgroup);
