/* Loads kernel modules, so that an image needs no modprobe of its own. */
#pragma once

/* Loads those of the initramfs, in the order of their names, and deletes them. */
void load_boot_modules(void);
/* Where the disk with all the other modules is mounted. */
const char *modules_directory(void);
/* Loads what the kernel asked for, by name or alias, after whatever that needs. */
int load_requested_module(const char *request);
