/* The guest's two network cards. Every guest has the same addresses (see network/slot.py). */
#pragma once

#define WORKLOAD_GATEWAY "10.254.1.1"

/* Brings up loopback and eth0, which belong to the workload. */
void configure_workload_network(void);
/* Moves eth1 to a namespace that only the returned listening socket holds, out of reach of the
   workload's firewall and routes. */
int listen_on_control_link(void);
