/* How much of its CPUs, memory and disk the guest uses. */
#pragma once

int on_measure(int fd);
