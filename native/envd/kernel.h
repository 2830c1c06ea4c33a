/* Small files under /proc and /sys, free memory, and the end of the world. */
#pragma once

#include <stddef.h>

int write_setting(int directory, const char *path, const char *value);
/* The number after "key " in a file such as memory.events, or -1. */
long read_counter(int directory, const char *path, const char *key);
/* Zeroes up to so many bytes of free memory, since a snapshot stores no zeros. */
void scrub_free_memory(size_t most);

/* Says why on the console and ends the guest. */
_Noreturn void die(const char *action);
/* Dies if a boot step returned a negative number; otherwise passes it on. */
int must(int result, const char *action);
