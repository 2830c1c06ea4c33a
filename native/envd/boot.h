/* From the initramfs to an ordinary Linux on the sandbox's disk. */
#pragma once

void boot(void);
/* If the kernel's command line names an init, that becomes PID 1, and this returns in a child. */
void hand_over_to_init(void);
