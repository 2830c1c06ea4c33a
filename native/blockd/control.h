/* The server's requests: one to a connection, each on a thread of its own. */
#pragma once

/* A thread's body. The argument is the connection's descriptor. */
void *serve_control(void *connection);
