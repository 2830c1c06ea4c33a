/* From the initramfs to an ordinary Linux on the sandbox's disk. */
#pragma once

void boot(void);
